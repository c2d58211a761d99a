"""GRPO on episodes: against TRL's trainer on the same turns, and against the sampler's own view."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
import trl
from tokenizers import Tokenizer, processors

from mlxtune.agents.play import TurnLoop
from mlxtune.session.session import Session
from tests import scripted, tiny
from tests.data import templates
from tests.oracle import error
from tests.runs import of_kind
from tests.trl_oracle import SecondStep, gradients, grpo_inputs_and_loss

QWEN = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text()
# None of the calls is spaced as the template would write it. One raises, and one has no tool.
PIECES = [
    '<tool_call>\n{"name":"add","arguments":{"n":1}}\n</tool_call>',
    '<tool_call>\n{"name": "add",  "arguments": {"n": -1}}\n</tool_call>',
    '<tool_call>\n{"name":"sub","arguments":{}}\n</tool_call>',
    '<tool_call>\n{"name":"add","arguments":{"n":2}}\n</tool_call>',
    "yes",
]
ROWS = [{"prompt": [{"role": "user", "content": f"Add {n}."}], "start": n} for n in range(2)]
CODE = '''
def add(n: int) -> int:
    """Add.

    Args:
        n: What.
    """
    if n < 0:
        raise ValueError("too low")
    return n + 1

class Counter:
    def reset(self, start, **row):
        self.total = start
        return f" You have {start}."

    def add(self, n: int) -> int:
        """Add.

        Args:
            n: What.
        """
        self.total += add(n)
        return self.total

    def get_reward(self):
        return self.total / 3

class Game:
    def reset(self):
        self.moves = 0

    def step(self, reply):
        self.moves += 1
        return f"Move {self.moves}", len(reply), self.moves == 3

def results(completions, **_):
    texts = [[m["content"] for m in each if m["role"] == "tool"] for each in completions]
    return [len(each) + len("".join(each)) / 50 for each in texts]
'''


def save_caller(folder, pieces, template):
    """Save a model that writes a few of the pieces, with chances that depend on the context."""
    folder = Path(scripted.save(folder, pieces, template, chooses=True))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = (
        processors.ByteLevel()
    )  # It adds no BOS, as these templates have none.
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = list(map(tokenizer.token_to_id, pieces))
    tensors = mx.load(str(folder / "model.safetensors"))
    tensors["lm_head.weight"][mx.array(tokens), 1] = 2.55  # Another piece may follow a piece.
    tensors["lm_head.weight"][mx.array(tokens), 2:] = 0.1 * normal((len(tokens), 30), seed=0)
    tensors["lm_head.weight"][:, :2] -= 3  # The same chances, from logits that round less.
    tensors["model.embed_tokens.weight"][:, 2:] = 0.1 * normal((tiny.VOCABULARY, 30), seed=3)
    for seed, name in enumerate(("self_attn.o_proj", "mlp.down_proj"), 1):
        key = f"model.layers.0.{name}.weight"
        tensors[key] = 0.02 * normal(tensors[key].shape, seed)
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
    return str(folder)


def normal(shape, seed):
    return mx.random.normal(shape, key=mx.random.key(seed))


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("models") / "caller", PIECES, QWEN)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "agent.py").write_text(CODE)
    return f"{tmp_path}/agent.py"


@pytest.fixture
def played(monkeypatch):
    """The samples of all turns, for each time that episodes were played."""
    rounds, converse, hear = [], Session.converse, TurnLoop.hear

    def conversing(*arguments):
        rounds.append([])
        return converse(*arguments)

    def hearing(loop, sample):
        rounds[-1].append(sample)
        return hear(loop, sample)

    monkeypatch.setattr(Session, "converse", conversing)
    monkeypatch.setattr(TurnLoop, "hear", hearing)
    return rounds


@pytest.fixture
def batches(monkeypatch):
    """The examples of each step."""
    steps, real = [], Session.forward_backward

    def noting(session, rows, *arguments):
        steps.append([row.examples[0] for row in rows])
        return real(session, rows, *arguments)

    monkeypatch.setattr(Session, "forward_backward", noting)
    return steps


def replaying(samples):
    """Return TRL's function for one turn. It has an answer only for a context that we sampled."""

    def answer(prompt_ids, *_, **__):
        answers = []
        for ids in prompt_ids:
            alike = [s for s in samples if s.tokens[s.weights == 0].tolist() == ids]
            assert alike, "TRL has built another context."
            samples.remove(alike[0])
            answers.append(alike[0].tokens[len(ids) :].tolist())
        return answers, None, None

    return answer


def masked_rows(inputs, keeps_all):
    """Return the tokens and the loss's mask of each of TRL's rows that has a gradient."""
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    is_real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1).bool()
    mask = torch.cat([0 * inputs["prompt_mask"], inputs["tool_mask"]], 1)
    return sorted(
        (ids[row][is_real[row]].tolist(), mask[row][is_real[row]].tolist())
        for row, advantage in enumerate(inputs["advantages"])
        if keeps_all or abs(advantage) > 1e-6  # TRL's zero has float32's rounding.
    )


REUSED = {"num_iterations": 2, "epsilon": 0.02}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("acts_on", "shared"),
    [
        ("tools", {"loss_type": "dapo"}),
        ("tools", {"loss_type": "grpo", "beta": 0.2, "temperature": 0.8}),
        ("tools", {"loss_type": "dr_grpo"} | REUSED),
        ("environment", {"loss_type": "dapo", "beta": 0.2} | REUSED),
        ("environment", {"loss_type": "grpo", "importance_sampling_level": "sequence"} | REUSED),
        ("environment", {"loss_type": "dr_grpo", "beta": 0.2}),
    ],
    ids=str,
)
def test_masks_losses_and_gradients_are_trls(
    train, config, tmp_path, caller, code, played, batches, acts_on, shared
):
    """TRL is handed each turn's tokens. It builds the contexts, runs the tools and rewards."""
    config |= {"model": caller, "learning_rate": 1e-4}  # At a higher rate, it forgets its pieces.
    functions = {}
    exec(CODE, functions)
    # TRL's limit is for a whole episode, and ours for a turn. Neither is reached.
    shared = shared | {"num_generations": 4, "max_completion_length": 600}
    own = {"objective": "grpo", "rewards": [f"{code}:results"], "max_turns": 3}
    if acts_on == "tools":
        own["tools"], theirs = [f"{code}:add"], {"tools": [functions["add"]]}
    else:
        own["environment"] = f"{code}:Counter"
        theirs = {"environment_factory": functions["Counter"]}
    is_reused = "num_iterations" in shared
    first_rate = 3e-4 if is_reused else 1e-4  # Enough to clip, or little enough to keep the pieces.
    if shared["loss_type"] == "dr_grpo":
        first_rate *= 100  # Its gradients are smaller.
    ours = SecondStep(train, config, tmp_path, ROWS, first_rate, rate=1024, **shared, **own)

    peer = ours.peer(ours.start)
    args = ours.settings(per_device_train_batch_size=8, max_tool_calling_iterations=2, **shared)
    trainer = trl.GRPOTrainer(
        peer.model,
        [functions["results"]],
        args=trl.GRPOConfig(**args),
        **ours.arguments(),
        **theirs,
    )
    unused = list(played[-1])
    trainer._generate_single_turn = replaying(unused)
    inputs, loss = grpo_inputs_and_loss(trainer, peer, ours, is_reused)
    figures, step = trainer._metrics["train"], ours.event

    assert not unused
    our_rows = sorted((each.tokens.tolist(), each.weights.tolist()) for each in batches[-1])
    assert our_rows == masked_rows(inputs, keeps_all="beta" in shared)
    assert step.loss == pytest.approx(loss.item(), rel=1e-4, abs=1e-7)
    assert error(ours.grads, gradients(peer, loss)) < 1e-4
    for name, their_name in {
        "reward": "reward",
        "completion_length": "completions/mean_length",
        "calls": "tools/call_frequency",
        "failed_calls_share": "tools/failure_frequency",
    }.items():
        assert step.metrics[name] == pytest.approx(figures[their_name][0], rel=1e-5)
    assert step.metrics["turns"] > 1.5
    assert 0 < step.metrics["failed_calls_share"] < 1
    if is_reused:
        assert 0 < step.metrics["clipped_share"] < 1
    if "beta" in shared:
        assert step.metrics["kl"] > 1e-5


@pytest.fixture
def sampler_kl(train, code):
    def of_steps(**settings):
        settings = {"objective": "grpo", "num_generations": 4, "max_turns": 4} | settings
        events = train(
            train_data=ROWS, iters=2, val_batches=0, temperature=0.8, learning_rate=1e-5, **settings
        )
        steps = of_kind(events, "step")
        assert min(step.metrics["turns"] for step in steps) > 1.5
        return [step.metrics["sampler_kl"] for step in steps]

    return of_steps


@pytest.mark.slow
def test_the_sampler_and_the_trainer_agree_over_several_turns(sampler_kl, caller, code):
    assert max(sampler_kl(model=caller, environment=f"{code}:Counter")) < 1e-6


@pytest.fixture
def thinker(tmp_path, code):
    """The settings of a game under a template that strips earlier reasoning."""
    pieces = ["<think>Hm.</think>", "<think>Well, well.</think>", "yes", "nope"]
    model = save_caller(tmp_path / "thinker", pieces, templates.QWEN3)
    return {"model": model, "environment": f"{code}:Game"}


@pytest.mark.slow
def test_they_agree_where_the_template_strips_reasoning(sampler_kl, thinker, batches):
    assert max(sampler_kl(**thinker)) < 1e-6
    assert len(batches[-1]) > 8  # Episodes have become several examples.


@pytest.mark.slow
def test_the_divergence_shows_a_context_that_differs(sampler_kl, thinker, monkeypatch):
    def with_other_context(loop, sample):
        tokens = sample.tokens.copy()
        tokens[: np.argmax(sample.weights) - 1] = tiny.BOS
        sample.tokens = tokens
        return hear(loop, sample)

    hear = TurnLoop.hear
    monkeypatch.setattr(TurnLoop, "hear", with_other_context)
    assert min(sampler_kl(**thinker)) > 1e-4
