"""Print a table row by row, so that a stage that is stopped leaves what it has measured."""

import traceback


def print_table(titles, rows):
    """`rows` has a function for each, which gives its other cells. True if none of them failed."""
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    failures = []
    for name, measure in rows.items():
        try:
            cells = measure()
        except Exception:
            cells = ["failed"]
            failures.append(f"\n{name}:\n```\n{traceback.format_exc()}```")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(*failures, sep="\n")
    return not failures
