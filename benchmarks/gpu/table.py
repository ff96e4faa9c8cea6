"""Print a table cell by cell, so that a stage that is stopped leaves what it has measured."""

import traceback


def print_table(titles, rows):
    """True if nothing failed. `rows` has a function for each, which gives its other cells.

    A cell may be a function too, so that a peer that fails or takes too long costs only its own.
    """
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    failures = []

    def attempt(name, measure, otherwise):
        try:
            return measure()
        except Exception:
            failures.append(f"\n{name}:\n```\n{traceback.format_exc()}```")
            return otherwise

    for name, measure in rows.items():
        print(f"| {name} |", end="", flush=True)
        for cell in attempt(name, measure, ["failed"]):
            print(
                f" {attempt(name, cell, 'failed') if callable(cell) else cell} |",
                end="",
                flush=True,
            )
        print()
    print(*failures, sep="\n")
    return not failures
