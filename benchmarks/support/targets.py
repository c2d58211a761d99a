"""Print figures beside their targets, and remember those that were missed.

Check a target in the part's own process. One that `in_own_process` misses would be forgotten.
"""

missed = []


def at_least(name, value, target):
    _report(name, value, value >= target, f"at least {target:g}")


def at_most(name, value, target):
    _report(name, value, value <= target, f"at most {target:g}")


def figure(name, value):
    """Print a figure that has no target."""
    note(f"{name}: {value:.5g}")


def note(text):
    """Print a line of text, aligned with the figures."""
    print(f"       {text}", flush=True)


def _report(name, value, is_met, target):
    verdict = "met" if is_met else "MISSED"
    print(f"{verdict:6} {name}: {value:.4g} ({target})", flush=True)
    if not is_met:
        missed.append(name)
