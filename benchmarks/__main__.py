"""Rerun every figure in the docs: python -m benchmarks [NAME ...]"""

import subprocess
import sys

NAMES = [
    *("speed", "feeding", "ranks", "step", "offload", "contexts", "convergence", "peft_match"),
    *("zoo", "real_data", "function_calling", "preference", "plan", "alarm", "leak", "data_scale"),
    *("answering", "metal", "frozen", "half_precision", "overnight", "templates"),
    *("first_config", "sweep", "merge", "rewards", "distillation", "sampled_memory"),
    *("vision", "vision_memory"),
]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    failed = []
    for name in sys.argv[1:] or NAMES:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
    sys.exit(f"Missed a target or failed: {', '.join(failed)}." if failed else 0)
