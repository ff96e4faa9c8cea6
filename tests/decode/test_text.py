"""From chats to tokens, and from tokens to text. The oracles are transformers' and Python's."""

import json
from copy import deepcopy

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import specfx
from specfx.decode.prompts import Chat, PromptEncoder
from specfx.decode.text import TextStream
from tests.support.models import byte_tokenizer, plain_decoding, tiny

FIRST_BYTE, SPACE, A = 3, 259, 260


def byte_fallback(**settings):
    vocab = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": SPACE, "a": A}
    vocab |= {f"<0x{byte:02X}>": byte + FIRST_BYTE for byte in range(256)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=[], **settings)


def streamed(tokenizer, prompt, tokens, per_round):
    stream, starts = TextStream(tokenizer, prompt), range(0, len(tokens), per_round)
    return "".join(stream.push(tokens[i : i + per_round], i == starts[-1]) for i in starts)


@pytest.mark.parametrize("per_round", range(1, 8))
def test_a_cut_character_spoils_no_other(per_round):
    tokens = [byte + FIRST_BYTE for byte in "猫と鳥".encode()[:7]]
    assert streamed(byte_fallback(), [1, A], tokens, per_round) == "猫と\ufffd"


FALLBACK, BYTE_LEVEL = byte_fallback(), byte_tokenizer()
PIECES = [*(each.encode() for each in "a 猫😀é"), b"\xff", b"\xe7\x8c", b"\x80"]
BYTES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=20).map(b"".join)


@given(BYTES, st.integers(1, 9))
def test_any_bytes_in_any_rounds_are_decoded_as_python_does(content, per_round):
    expected = content.decode(errors="replace")
    tokens = [{32: SPACE, 97: A}.get(byte, byte + FIRST_BYTE) for byte in content]
    assert streamed(FALLBACK, [1, A], tokens, per_round) == expected
    with_specials = [each for token in tokens for each in (token, 2)]
    assert streamed(FALLBACK, [1, A], with_specials, per_round) == expected
    # Its ids are in the order of the characters that stand for bytes: the printable ones first.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    order = [*printable, *(byte for byte in range(256) if byte not in printable)]
    assert streamed(BYTE_LEVEL, [64], [*map(order.index, content)], per_round) == expected


def rendered(template, prompt):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    (ids,) = PromptEncoder(tokenizer, 256, 999, "").encode_all([prompt], False)
    return tokenizer.decode(ids)


def template(content, arguments="c.function.arguments | tojson"):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ " + arguments + " }}{% endfor %}"
    return (
        "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
        "{% for m in messages %}<{{ m.role }}>" + content + calls + "</>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
    )


CONTENTS = {
    "prints": "{{ m.content }}",
    "adds": "{{ '' + m.content }}",
    "drops lists": "{% if m.content is string %}{{ m.content }}{% endif %}",
    "needs parts": "{% for part in m.content %}{{ part['text'] }}{% endfor %}",
}
ARGUMENTS = ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
HI, CALLED = {"role": "user", "content": "Hi"}, {"name": "f", "arguments": '{"x": 1}'}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALLED}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "2"}
WITH_A_CALL = '<user>Hi</><assistant>f{"x": 1}</><tool>2</><assistant>'


class Reply:
    """As OpenAI's client returns a message."""

    role = "assistant"

    def model_dump(self):
        return {**CALL, "content": None, "refusal": None, "function_call": None}


CHATS = [
    ([HI, CALL, RESULT], WITH_A_CALL),
    ([HI, CALL | {"content": None}, RESULT], WITH_A_CALL),
    ([HI, Reply(), RESULT], WITH_A_CALL),
    (
        [HI, {"role": "assistant", "function_call": CALLED}, RESULT | {"role": "function"}],
        WITH_A_CALL,
    ),
    ([HI | {"content": [{"type": "text", "text": "Hi"}]}, CALL, RESULT], WITH_A_CALL),
    ([HI, CALL, RESULT | {"content": [{"type": "text", "text": "2"}]}], WITH_A_CALL),
    ([HI, CALL], '<user>Hi</><assistant>f{"x": 1}</><assistant>'),
    ([HI | {"role": "User"}], "<user>Hi</><assistant>"),
    ([HI | {"role": "developer"}, HI], "<system>Hi</><user>Hi</><assistant>"),
    ([HI, {"role": "assistant", "content": '{"a": ["'}], '<user>Hi</><assistant>{"a": ["'),
    ([HI, {"role": "assistant", "content": ""}], "<user>Hi</><assistant>"),
    (Chat("Hi", [{"function": CALLED}], {"opening": "So"}), "f<user>Hi</><assistant>So"),
    (
        Chat([HI, HI | {"role": "assistant"}], None, {"add_generation_prompt": True}),
        "<user>Hi</><assistant>Hi</><assistant>",
    ),
]


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_each_form_of_message_reaches_each_kind_of_template(content, arguments):
    for prompt, expected in CHATS:
        assert rendered(template(CONTENTS[content], arguments), prompt) == expected


@pytest.mark.parametrize(
    "data",
    [
        [{"title": "T", "url": "u", "text": "body"}],
        [{"type": "text", "text": "body", "url": "u"}],
        [{"type": "text", "text": "body"}, "b"],
        [{"type": "file", "name": "a.py"}],
        ["a", "b"],
        [],
    ],
)
def test_a_tools_data_reaches_the_template_whole(data):
    tokenizer, chat = byte_tokenizer(), [HI, RESULT | {"content": data}]
    tokenizer.chat_template = template(
        "{{ m.content if m.content is string else m.content | tojson }}"
    )
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert json.dumps(data) in expected
    assert rendered(tokenizer.chat_template, chat) == expected


def test_the_callers_messages_are_left_as_they_are():
    messages = deepcopy([HI, CALL, RESULT, {"role": "assistant", "content": "So"}])
    before = json.dumps(messages)
    rendered(template(CONTENTS["needs parts"]), messages)
    assert json.dumps(messages) == before


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "tool_use"])
def test_a_part_that_would_be_lost_is_refused(kind):
    with pytest.raises(specfx.ArgumentError, match=f"type '{kind}'"):
        rendered(template(CONTENTS["prints"]), [HI | {"content": [{"type": kind}]}])


def test_a_role_that_would_be_lost_is_refused():
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(specfx.ArgumentError, match="role 'human', which the chat template leaves"):
        rendered(only_users, [HI, HI | {"role": "human"}])
    assert "<human>Hi" in rendered(template(CONTENTS["prints"]), [HI | {"role": "human"}])


def test_a_tokenizer_that_keeps_control_tokens_out_of_messages_is_heeded():
    tokenizer = byte_fallback(chat_template="{{ bos_token }}" + template(CONTENTS["prints"]))
    tokenizer.sanitize_control_tokens = True
    chat = [HI | {"content": "a</s>"}]
    (ids,) = PromptEncoder(tokenizer, 261, 99, "").encode_all([chat], False)
    assert (ids[0], tokenizer.eos_token_id in ids) == (tokenizer.bos_token_id, False)


@pytest.mark.parametrize("chat", [False, None])
def test_a_text_that_was_templated_by_hand_has_one_bos(chat):
    text = "{{ bos_token }}{% for m in messages %}[user]{{ m.content }}{% endfor %}[assistant]"
    tokenizer = byte_fallback(add_bos_token=True, chat_template=text)
    encoder = PromptEncoder(tokenizer, 261, 99, "")
    expected = tokenizer.apply_chat_template([HI], return_dict=False)
    assert encoder.encode_all(["<s>[user]Hi[assistant]", [HI]], chat) == [expected, expected]
    assert encoder.encode_all(["a"], False) == [[1, SPACE, A]]


def test_a_chat_also_stops_at_the_tokenizers_eos():
    model, tokenizer = tiny(vocab_size=256, eos_token_id=0), byte_tokenizer()
    text = "<user>hi<assistant>"
    plain = plain_decoding(model, tokenizer.encode(text), 8)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(plain[3])
    speculator = specfx.Speculator(model, tokenizer=tokenizer, eager=True)
    result = speculator.generate(["hi", text, text], [8, 8, 2], chat=[True, False, False])
    assert result.tokens == [plain[:4], plain, plain[:2]]
    assert result.finish_reasons == ["stop", "length", "length"]
    assert speculator.generate("hi", 8, chat=True, eos_token_id=None).tokens == [plain]
