"""How the scripts that check a model report."""

from collections.abc import Iterable


def report(checks: Iterable[tuple[bool, str]]) -> None:
    """Prints each outcome as it arrives, and exits with a failure if any was one."""
    failed = False
    for passed, message in checks:
        failed |= not passed
        print(f"{'ok' if passed else 'FAILED':7}{message}", flush=True)
    raise SystemExit(int(failed))
