"""From what a user asks to checked token ids and settings."""

from specfx.decode.prompts.chats import Chat
from specfx.decode.prompts.encoder import SAMPLE_PROMPTS, PromptEncoder

__all__ = ["SAMPLE_PROMPTS", "Chat", "PromptEncoder"]
