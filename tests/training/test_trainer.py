"""`Trainer`: a loop of one's own, a model of one's own, and callbacks that act."""

import mlx.core as mx
import mlx_lm
import pytest
from huggingface_hub.utils import are_progress_bars_disabled

import mlxtune
from mlxtune.engine.trees import trainable
from mlxtune.session.updates import Updater
from mlxtune.training.throttle import Throttle
from tests import tiny
from tests.failing_gpu import WATCHDOG, FailingGpu
from tests.faults import megabyte
from tests.oracle import error
from tests.runs import contents, figures, metrics, of_kind, weights
from tests.training.test_resume import TOLERANCE, PowerCutError, assert_same_run, fail_at

ROWS = tiny.texts(2)
TOKENS = mx.array([[5, 6, 7, 8, 9]])


@pytest.fixture
def alone(config):
    """The settings of a trainer that is handed its batches."""
    return {key: value for key, value in config.items() if key != "data"}


def trainer_of(config, *arguments, **options):
    return mlxtune.Trainer(config, *arguments, quiet=True, **options)


def test_steps_by_hand_are_those_of_fit_and_resume_exactly(alone, tmp_path, monkeypatch):
    monkeypatch.setattr("mlxtune.session.build.span_of", lambda *_: 1)  # The rows are all alike.
    settings = alone | {"grad_accumulation_steps": 2, "steps_per_eval": 2, "batch_size": 1}
    settings |= {"lora_parameters": {"dropout": 0.2}}
    calm = settings | {"adapter_path": str(tmp_path / "calm")}
    mlxtune.train(calm, train_data=ROWS[:1], valid_data=ROWS, quiet=True)
    for until, resume in ((3, False), (4, True)):
        trainer = trainer_of(settings | {"resume": resume}, valid_data=ROWS)
        while trainer.iter < until:
            assert trainer.step(ROWS[:1]).iter == trainer.iter
        assert trainer.save() == tmp_path / "run"
    assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) <= TOLERANCE
    expected = figures(tmp_path / "calm", ["loss"])
    assert figures(tmp_path / "run", ["loss"]) == pytest.approx(expected, rel=TOLERANCE, abs=0)


@pytest.mark.parametrize(
    "schedule",
    ["cosine", "linear", {"name": "linear_schedule", "arguments": [1e-3, 0, 2]}],
    ids=str,
)
def test_a_step_at_a_rate_of_zero_is_refused_and_the_run_saved(alone, tmp_path, schedule):
    trainer = trainer_of(
        alone | {"iters": 3, "grad_accumulation_steps": 2, "lr_schedule": schedule}
    )
    assert [trainer.step(ROWS).grad_norm is None for _ in range(3)] == [True, False, False]
    with pytest.raises(mlxtune.InputError, match=r"Set iters .* lr_schedule: constant"):
        trainer.step(ROWS)
    assert error(weights(tmp_path / "run"), trainable(trainer.model)) == 0


def test_a_loop_at_a_constant_rate_makes_a_partial_update_only_if_it_ends(alone, tmp_path):
    settings = alone | {"iters": 3, "grad_accumulation_steps": 2, "batch_size": 1}
    trainer = trainer_of(settings)
    assert [trainer.step(ROWS).grad_norm is None for _ in range(4)] == [True, False, True, False]
    calm = settings | {"adapter_path": str(tmp_path / "calm")}
    mlxtune.train(calm, train_data=ROWS[:1], quiet=True)
    trainer = trainer_of(settings)
    for _ in range(3):
        trainer.step(ROWS[:1])
    assert error(weights(trainer.save()), weights(tmp_path / "calm")) < 1e-4


def test_a_copy_replaces_no_other_runs_adapter(alone, tmp_path):
    other = trainer_of(alone | {"adapter_path": str(tmp_path / "other")}, valid_data=ROWS)
    other.step(ROWS)
    other.save()
    other.save(tmp_path / "copy")
    (tmp_path / "other/checkpoint.safetensors").unlink()
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft/adapter_config.json").write_text('{"peft_type": "LORA"}')
    before, trainer = contents(tmp_path), trainer_of(alone)
    for name in ("other", "other/best", "copy", "peft", "other/metrics.jsonl"):
        with pytest.raises(mlxtune.InputError, match=r"[Cc]hoose another"):
            trainer.save(tmp_path / name)
    assert contents(tmp_path) == before


def test_a_copy_is_saved_again_and_that_of_an_earlier_trainer_is_kept(alone, tmp_path):
    first, copy = trainer_of(alone), tmp_path / "copy"
    for _ in range(2):
        first.step(ROWS)
        first.save(copy)
    assert not (copy / "earlier-1").exists()
    second = trainer_of(alone)
    second.step(ROWS)
    second.save(copy)
    assert error(weights(copy), trainable(second.model)) == 0
    assert error(weights(copy / "earlier-1"), trainable(first.model)) == 0


def test_save_writes_the_report(alone, tmp_path, reports):
    trainer = trainer_of(alone)
    trainer.step(ROWS)
    trainer.save()
    assert "<svg" in (tmp_path / "run/report.html").read_text()


def test_frequent_reports_are_put_off_and_the_last_is_written():
    clock, written = [0.0], []

    def write():
        clock[0] += 100
        written.append(clock[0])

    task = Throttle(lambda: clock[0])
    for _ in range(50):
        task.request(write)
    assert len(written) == 1
    task.flush()
    task.flush()
    assert len(written) == 2


@pytest.mark.parametrize("iters", [1, 3])
def test_the_last_lines_give_the_losses_of_a_short_run(alone, capsys, iters):
    result = mlxtune.train(alone | {"iters": iters}, train_data=ROWS)
    losses = [f"{event['loss']:.3f}" for event in result.history if event["event"] == "step"]
    told = f"went from {losses[0]} to {losses[-1]}." if iters > 1 else f"was {losses[0]}."
    assert f"The training loss {told}" in capsys.readouterr().err


def test_quiet_hides_the_hubs_bars(alone):
    hidden = []
    trainer_of(alone, callbacks=[lambda _: hidden.append(are_progress_bars_disabled())]).step(ROWS)
    assert set(hidden) == {True}
    assert not are_progress_bars_disabled()


def test_notes_on_what_trains_come_only_from_training(cli, config_file, config, tmp_path):
    shape = {"fine_tune_type": "dora", "lora_parameters": {"keys": ["q_proj"]}, "num_layers": 9}
    model = tiny.save(tmp_path / "3bit", bits=3, num_hidden_layers=1)
    said = cli("lora", "-c", config_file(model=model, iters=1, val_batches=0, **shape))[2]
    assert (said.count("mlx-lm cannot load"), said.count("num_layers is 9")) == (1, 1)
    for command in (
        ("chat", config["adapter_path"], "--prompt", "a", "--max-tokens", 1),
        ("lora", "--adapter-path", config["adapter_path"], "--test", "--test-batches", 1),
        ("export", config["adapter_path"], "--format", "peft", "--output", tmp_path / "peft"),
    ):
        code, _, said = cli(*command)
        assert (code, "mlx-lm cannot" in said, "num_layers is" in said) == (0, False, False)


def test_only_a_model_whose_own_weights_trained_is_said_to_keep_them(config, model_folder, caplog):
    model, tokenizer = mlx_lm.load(model_folder)
    trainer_of(config | {"test": True, "adapter_path": ""}, model, tokenizer)
    trainer_of(config | {"fine_tune_type": "full"}, model, tokenizer)
    assert "keeps what" not in caplog.text
    trainer_of(config, model, tokenizer)
    assert "keeps what" in caplog.text


def test_a_batch_longer_than_the_data_gets_a_new_plan(alone):
    seen = []
    trainer = trainer_of(alone | {"iters": 1}, callbacks=[seen.append], train_data=ROWS)
    step = trainer.step(tiny.texts(2, 300, 300))
    trainer.fit()  # It has nothing left to do, but it reports the plan as it stands.
    first, *_, last = of_kind(seen, "plan")
    assert 2 * first.peak_bytes < last.peak_bytes
    assert step.peak_bytes == pytest.approx(last.peak_bytes, rel=0.2)


def test_a_leak_in_a_loop_of_ones_own_is_named(alone):
    seen, kept = [], []
    trainer = trainer_of(alone, callbacks=[seen.append])
    while not of_kind(seen, "alarm") and trainer.iter < 20:
        kept.append(megabyte())
        trainer.step(ROWS)
    assert "kept" in of_kind(seen, "alarm")[0].holder


def test_a_batch_with_nothing_to_learn_changes_nothing(alone):
    trainer = trainer_of(alone | {"optimizer": "sgd"})
    trainer.step(ROWS)
    before = trainable(trainer.model)
    assert trainer.step([mlxtune.Example([5, 6, 7], 0)]).loss == 0
    assert error(trainable(trainer.model), before) == 0


def test_nothing_is_written_before_a_step_and_an_error_in_one_saves(alone, tmp_path):
    trainer = trainer_of(alone, callbacks=[fail_at(2)])
    trainer.logprobs(ROWS)
    trainer.generate(["a"], max_tokens=2)
    assert not (tmp_path / "run").exists()
    trainer.step(ROWS)
    with pytest.raises(PowerCutError):
        trainer.step(ROWS)
    assert error(weights(tmp_path / "run"), trainable(trainer.model)) == 0
    assert trainer.step(ROWS).iter == 3


def test_a_trainer_whose_update_failed_refuses_to_go_on(alone, monkeypatch):
    trainer = trainer_of(alone)
    trainer.step(ROWS)
    trainer.save()
    with monkeypatch.context() as patches:
        gpu, apply = FailingGpu(patches, lambda call: True, WATCHDOG), Updater.apply

        def failing(updater):
            gpu.is_armed = True
            return apply(updater)

        patches.setattr(Updater, "apply", failing)
        with pytest.raises(mlxtune.MlxtuneError, match="held up the display"):
            trainer.step(ROWS)
    with pytest.raises(mlxtune.MlxtuneError, match="resume=True"):
        trainer.save()
    assert trainer_of(alone | {"resume": True}).step(ROWS).iter == 2


def test_a_callback_samples_logs_and_stops_without_disturbing_the_run(config, tmp_path, capsys):
    def look(event):
        if event.event == "step":
            [sample] = trainer.generate(["abc"], max_tokens=3)
            trainer.log(surprise=-trainer.logprobs([sample])[0].sum())
            if event.iter == 3:
                trainer.stop()

    settings = config | {"lora_parameters": {"dropout": 0.3}, "neftune_alpha": 5, "iters": 6}
    calm = settings | {"adapter_path": str(tmp_path / "calm"), "steps_per_eval": 3}
    mlxtune.train(calm, quiet=True)
    trainer = mlxtune.Trainer(settings, callbacks=[look])
    result = trainer.fit()
    last = [event["event"] for event in result.history[-5:]]
    assert last == ["step", "log", "validation", "save", "end"]
    assert result.history == metrics(tmp_path / "run")
    assert (result.iters, result.history[-4]["metrics"]["surprise"] > 0) == (3, True)
    assert "Iter 1: surprise " in capsys.readouterr().out
    assert trainer.fit().iters == trainer.fit().iters == 6
    assert_same_run(tmp_path / "run", tmp_path / "calm")


def test_a_callback_cannot_step(config):
    trainer = trainer_of(config, callbacks=[lambda _: trainer.step(ROWS)])
    with pytest.raises(mlxtune.InputError, match="callback cannot call step"):
        trainer.fit()


def test_a_test_alone_has_a_history(config):
    result = mlxtune.train(config | {"test": True, "adapter_path": ""}, quiet=True)
    assert [(e["event"], e["loss"]) for e in result.history] == [("test", result.test_loss)]


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_a_loaded_model_trains_in_place_as_one_from_files(config, model_folder, tmp_path, kind):
    settings = config | {"fine_tune_type": kind, "num_layers": 2}
    mlxtune.train(settings | {"adapter_path": str(tmp_path / "calm")}, quiet=True)
    model, tokenizer = mlx_lm.load(model_folder)
    del settings["model"]
    trainer = trainer_of(settings, model, tokenizer)
    trainer.fit()
    assert trainer.model is model
    assert_same_run(tmp_path / "run", tmp_path / "calm")
    copy = trainer.save(tmp_path / "deep" / "copy")
    loaded, _ = mlx_lm.load(model_folder, adapter_path=str(copy))
    assert mx.allclose(loaded(TOKENS), model(TOKENS), atol=1e-5)


def test_a_cell_that_is_run_again_gives_the_same_run(alone, model_folder, caplog):
    model, tokenizer = mlx_lm.load(model_folder)
    first = trainer_of(alone, model, tokenizer)
    losses = [first.step(ROWS).loss for _ in range(2)]
    first.save()
    second = trainer_of(alone, model, tokenizer)
    assert [second.step(ROWS).loss for _ in range(2)] == pytest.approx(losses)
    assert "adapters of an earlier trainer are taken off" in caplog.text
    with pytest.raises(mlxtune.InputError, match="another trainer takes the model"):
        first.step(ROWS)
    third = trainer_of(alone | {"rank": 3}, model, tokenizer)
    assert third.model.layers[0].mlp.up_proj.lora_a.shape[1] == 3


def test_a_trainer_leaves_the_folder_of_a_later_one_alone(alone, tmp_path):
    first = trainer_of(alone)
    first.step(ROWS)
    second = trainer_of(alone)
    second.step(ROWS)
    before = contents(tmp_path / "run")
    with pytest.raises(mlxtune.InputError, match="changed by another run"):
        first.save()
    with pytest.raises(mlxtune.InputError, match="holds a run"):
        first.save(tmp_path / "run")
    assert contents(tmp_path / "run") == before
    assert second.step(ROWS).iter == 2


def test_adapters_that_mlx_lm_has_loaded_are_trained_further(config, model_folder, tmp_path):
    shape = {"num_layers": 2, "lora_parameters": {"rank": 3, "scale": 5, "keys": ["mlp.up_proj"]}}
    first = mlxtune.train(config | shape | {"adapter_path": str(tmp_path / "first")}, quiet=True)
    further = {
        "resume_adapter_file": str(first.adapter_path),
        "adapter_path": str(tmp_path / "calm"),
    }
    mlxtune.train(config | further, quiet=True)
    model, tokenizer = mlx_lm.load(model_folder, adapter_path=str(first.adapter_path))
    with pytest.raises(mlxtune.InputError, match="rank was 3 and is now 8"):
        trainer_of(config | {"rank": 8}, model, tokenizer)
    for _ in range(2):
        mlxtune.train(config, model=model, tokenizer=tokenizer, quiet=True)
        assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) <= TOLERANCE


def test_a_loaded_model_resumes_and_another_does_not(config, model_folder, tmp_path, cli):
    def run(model=None, callbacks=(), **changes):
        own, tokenizer = mlx_lm.load(model_folder)
        settings = {key: value for key, value in (config | changes).items() if key != "model"}
        mlxtune.train(settings, callbacks, model=model or own, tokenizer=tokenizer, quiet=True)

    run(adapter_path=str(tmp_path / "calm"))
    with pytest.raises(PowerCutError):
        run(callbacks=[fail_at(2)])
    with pytest.raises(mlxtune.InputError, match=r"it with resume=True, or .* overwrite=True"):
        run()
    with pytest.raises(mlxtune.InputError, match="the model has changed"):
        run(tiny.model(dtype=mx.bfloat16, num_hidden_layers=2), resume=True)
    code, _, said = cli("lora", "--resume", "--adapter-path", tmp_path / "run")
    assert (code, "handed its model in Python" in said) == (2, True)
    run(resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "calm")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda t: t.fit(), "no data to fit"),
        (lambda t: t.step([]), "rows should be a list that is not empty"),
        (lambda t: t.step(ROWS[0]), "rows should be a list"),
        (lambda t: t.step([ROWS[0], {"txt": "a"}]), r"rows\[1\]: .*Did you mean text"),
        (lambda t: t.step([[5] * 51]), r"rows\[0\]: it needs 51 tokens.*max_seq_length"),
        (lambda t: t.logprobs([[5, 9999]]), r"rows\[0\]: token 9999"),
        (lambda t: t.step([(mlxtune.Example([5, 6]),) * 2]), "takes one example"),
        (lambda t: t.generate("text"), "prompts should be a list"),
        (lambda t: t.generate([[]]), r"prompts\[0\]: the prompt has no tokens"),
        (lambda t: t.generate([[{"role": "assistant", "content": "a"}]]), "do not end with"),
        (lambda t: t.generate(["a"], temperature=-1), "temperature is -1"),
        (lambda t: t.generate(["a"], max_tokens=0), "max_tokens is 0"),
        (lambda t: t.log(answer="text"), "one number for each of answer"),
    ],
)
def test_a_wrong_argument_is_named(alone, tmp_path, call, said):
    with pytest.raises(mlxtune.InputError, match=said):
        call(trainer_of(alone | {"max_seq_length": 50}))
    assert not (tmp_path / "run").exists()


def test_a_wrong_model_is_named(alone, model_folder):
    model, tokenizer = mlx_lm.load(model_folder)
    for settings, arguments, said in [
        (alone, [model_folder], "model should be one that mlx_lm.load returns"),
        ({}, [model], "Pass both model and tokenizer"),
        (alone | {"offload": "all"}, [model, tokenizer], "offload: all"),
    ]:
        with pytest.raises(mlxtune.InputError, match=said):
            trainer_of(settings, *arguments)
