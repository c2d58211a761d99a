"""Print figures beside their targets, and exit with 1 if one was missed."""

import sys

_missed = []


def at_least(name, value, target):
    _report(name, value, value >= target, f"at least {target:g}")


def at_most(name, value, target):
    _report(name, value, value <= target, f"at most {target:g}")


def figure(name, value):
    print(f"       {name}: {value:.5g}", flush=True)


def finish():
    sys.exit(1 if _missed else 0)


def _report(name, value, met, target):
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:.4g} ({target})", flush=True)
    if not met:
        _missed.append(name)
