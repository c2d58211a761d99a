"""The table of all benchmarks. It names their functions, so that a listing imports none of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """One measurement.

    `function` is its path below `benchmarks`. It is called with an empty folder, and then with
    the command line's further words, which `arguments` describes.
    """

    function: str
    summary: str
    arguments: str = ""


SUBJECTS = {
    "memory": {
        "narrow": Part("memory.steps.narrow", "A step of 8B/16, against mlx-lm's"),
        "smol": Part("memory.steps.smol", "The same for SmolLM2-135M"),
        "4bit": Part("memory.steps.four_bit", "The same in 4 bits and bfloat16"),
        "context": Part("memory.steps.long_context", "8,192 tokens, with block inputs on disk"),
        "recurrent": Part("memory.steps.recurrent", "A model with recurrent layers"),
        "preference": Part("memory.preference.main", "A step of DPO and of ORPO"),
        "8b": Part("memory.weights_on_disk.llama_8b", "Llama 3 8B in a process of 2 GB"),
        "streaming": Part("memory.weights_on_disk.streaming", "What weights on disk cost"),
        "plan": Part("memory.plan.main", "The plan's predictions, against real runs"),
        "questions": Part("memory.questions.main", "questions on ten times the documents"),
    },
    "speed": {
        "epochs": Part("speed.epochs.main", "Tokens a second, against mlx-lm", "[WORKLOAD ...]"),
        "savings": Part("speed.epochs.savings", "What each saving gives", "[WORKLOAD ...]"),
        "overhead": Part("speed.overhead.main", "Python's time in an iteration"),
        "ranks": Part("speed.ranks.main", "Two ranks, against one"),
        "grpo": Part("speed.grpo.main", "An iteration of GRPO, against mlx-lm-lora"),
        "vision": Part("speed.vision.main", "Epochs on images, against mlx-vlm"),
        "predict": Part("speed.predict.against_a_loop", "predict, against mlx_lm.generate"),
        "predict-rows": Part("speed.predict.scaling", "predict on ten times the rows"),
        "commands": Part("speed.commands.main", "The wait for --help, and for a report"),
    },
    "metal": {
        "steps": Part("metal.steps.main", "Memory, time and the plan's error, against mlx-lm"),
        "budgets": Part("metal.budgets.shrinking", "An iteration's time as the budget shrinks"),
        "profile": Part("metal.profile.main", "A measured tile, against fixed ones", "[MODEL ...]"),
        "contexts": Part("metal.budgets.contexts", "The longest context on each size of Mac"),
        "frozen-speed": Part("metal.frozen_cache.speed", "Epochs with the frozen cache"),
        "frozen-memory": Part("metal.frozen_cache.memory", "Models larger than their budget"),
        "grpo": Part("metal.objectives.grpo", "The memory of GRPO"),
        "sampling": Part("metal.sampling.main", "Groups of completions, against waves"),
        "distillation": Part("metal.objectives.distillation", "The memory of distillation"),
        "vision": Part("metal.vision.main", "A step on an image, against mlx-vlm"),
        "predict": Part("metal.predict.main", "predict, against mlx_lm.generate"),
        "documents": Part("metal.documents.main", "100 pages, from questions to eval, in 16 GB"),
        "lag": Part("metal.long_runs.lag", "Alarms while the footprint lags"),
        "overnight": Part("metal.long_runs.overnight", "7,500 iterations on a Mac of 16 GB"),
        "clock": Part("metal.clock.main", "The twin's clock, against published speeds"),
    },
    "alarms": {
        "leaks": Part("alarms.leaks.main", "How soon real leaks are named"),
        "healthy": Part("alarms.healthy.main", "False alarms in healthy runs"),
        "cost": Part("alarms.cost.main", "The time that watching memory takes"),
        "growth": Part("alarms.growth.main", "Memory over a long run", "[RUN ...]"),
    },
    "learning": {
        "convergence": Part("learning.convergence.main", "The loss, against mlx-lm", "[SEED ...]"),
        "bfloat16": Part("learning.convergence.bfloat16", "The same in bfloat16", "[SEED ...]"),
        "init": Part("learning.first_config.main", "init, against mlx-lm's defaults", "[SET ...]"),
        "identity": Part("learning.first_config.identity", "A new name, with init's config"),
        "classifier": Part("learning.classifier.main", "banking77, against logistic regression"),
        "sweep": Part("learning.sweep.main", "A sweep, against the full grid", "[ITERATIONS ...]"),
        "tool-calls": Part("learning.examples.tool_calls", "configs/function-calling.yaml"),
        "preference": Part("learning.examples.preference", "configs/preference.yaml"),
        "grpo": Part("learning.examples.grpo", "configs/grpo.yaml"),
        "agent": Part("learning.examples.agent", "configs/lookup-sft.yaml and lookup-grpo.yaml"),
        "vision": Part("learning.examples.vision", "configs/vision.yaml"),
        "distillation": Part("learning.distillation.main", "Distillation, against plain tuning"),
        "documents": Part("learning.documents.main", "Three ways to learn from SQuAD", "[FILE]"),
    },
    "exactness": {
        "peft": Part("exactness.peft.main", "Three steps, against transformers with PEFT"),
        "architectures": Part("exactness.architectures.main", "Each one, against plain autodiff"),
    },
    "data": {
        "tokens": Part("data.tokens.main", "Public sets, against transformers", "[PATH ...]"),
        "templates": Part("data.templates.main", "Public chat templates", "[FOLDER ...]"),
        "rows": Part("data.scale.rows", "From 100,000 to 1,000,000 rows"),
        "limits": Part("data.scale.limits", "Refusing a file of 500 MB"),
    },
    "export": {
        "merge": Part("export.merge", "The gain that a merged 4-bit model keeps"),
        "shipping": Part("shipping.main", "From a CSV file to Ollama and two servers"),
        "gguf": Part("export.whole_gguf", "The gain that a 4-bit GGUF keeps, by llama.cpp"),
    },
}
