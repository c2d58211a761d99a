"""Tools and environments answer a model's turn as in TRL, and no tool can hold up a run."""

import asyncio
import itertools
import json
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from transformers.utils import get_json_schema

from mlxtune.agents.environment import Environments, Response
from mlxtune.agents.episode import Episode
from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from mlxtune.graders import find_graders

CHARACTERS = SimpleNamespace(decode=lambda tokens, **_: "".join(map(chr, tokens)))
PATIENCE = 30


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def turn(environment, text, ending="\0"):
    sample = Sample([ord(">")], [*map(ord, text + ending)], CHARACTERS, [[0]])
    return sample.as_message(environment.schemas), sample


def say(environment, text):
    return environment.respond(*turn(environment, text)).result(PATIENCE)


def contents(response):
    return [message["content"] for message in response.messages]


def case(**columns):
    return Case("rows.jsonl:7", "Go", [1], columns=columns)


def start(tools=None, factory=None, count=1, row=None, **settings):
    environments = Environments(Config(objective="grpo", **settings), tools, factory)
    return environments.start([case(**row or {})] * count)


def tool(function):
    """Give a function without arguments the docstring that a schema needs."""
    function.__doc__ = "Do it."
    return function


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def spaced(a: int):
    "Do it.\n\nArgs: \n    a: A number."


class Counter:
    def reset(self, first=0, **_):
        self.count = first
        return f"It is {first}."

    def increase(self, by: int) -> int:
        """Increase the count.

        Args:
            by: How much.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return self.count

    def _cheat(self):
        self.count = 99

    @property
    def secret(self):
        raise AssertionError


class Game:
    def reset(self, word):
        self.word = word

    def step(self, reply):
        return f"Not {reply}.", 1 if reply == self.word else -0.25, reply == self.word

    def close(self):
        raise AssertionError


def test_functions_and_public_methods_are_the_tools():
    one, other = start([add], Counter, count=2, row={"first": 5, "unused": 1})
    assert one.schemas == [get_json_schema(add), get_json_schema(Counter().increase)]
    assert one.observation == "It is 5."
    assert not one.answers(*turn(one, "It is seven."))
    assert say(one, call("increase", by=2) + call("add", a=1, b=2)) == Response(
        [
            {"role": "tool", "name": "increase", "content": "7"},
            {"role": "tool", "name": "add", "content": "3"},
        ],
        calls=2,
    )
    assert (one.reward(), other.reward()) == (7, 5)


@pytest.mark.parametrize("name", ["reset", "get_reward", "_cheat", "secret", "__init__", "eval"])
def test_the_model_reaches_only_the_listed_tools(name):
    [environment] = start(factory=Counter, row={"first": 5})
    response = say(environment, call(name))
    assert contents(response) == [str({"error": f"Tool {name} not found."})]
    assert (response.failed_calls, environment.reward()) == (1, 5)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (call("add", a=1), "missing 1 required"),
        (call("add", a=1, b="2"), "unsupported operand"),
        ('<tool_call>{"name": "add", "arguments": {"a": }}</tool_call>', "could not be parsed"),
        ('<tool_call>{"name": "add", "argu', "could not be parsed"),
        ('{"name": "add", "parameters": {"a": 1, b}}', "could not be parsed"),
    ],
)
def test_a_bad_call_goes_back_to_the_model(text, told):
    [environment] = start([add])
    assert environment.answers(*turn(environment, text))
    response = say(environment, text)
    assert (response.calls, response.failed_calls, response.is_done) == (1, 1, False)
    assert told in contents(response)[0]


def test_a_call_that_was_cut_is_not_a_bad_one():
    [environment] = start([add])
    assert not environment.answers(*turn(environment, '<tool_call>{"name": "ad', ending=""))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error", [OSError("no"), TimeoutError("no"), SystemExit("no"), asyncio.CancelledError("no")]
)
def test_whatever_a_tool_raises_goes_back_to_the_model(error, is_async):
    def plain():
        raise error

    async def awaited():
        raise error

    failing = tool(awaited if is_async else plain)
    [environment] = start([failing, add])
    response = say(environment, call(failing.__name__) + call("add", a=1, b=1))
    told = "no" if isinstance(error, Exception) else repr(error)
    assert (contents(response), response.failed_calls) == ([str({"error": told}), "2"], 1)


def test_episodes_call_side_by_side_and_so_do_the_async_functions_of_a_turn():
    threads, tasks = threading.Barrier(3, timeout=5), asyncio.Barrier(6)

    @tool
    def meet():
        return threads.wait() >= 0

    @tool
    async def gather():
        return await tasks.wait() >= 0

    episodes = start([meet, gather], count=3, tool_timeout=5)
    text = call("gather") + call("meet") + call("gather")
    futures = [each.respond(*turn(each, text)) for each in episodes]
    assert [contents(future.result(PATIENCE)) for future in futures] == [["True"] * 3] * 3


def test_an_environment_gets_its_calls_in_order():
    class Log:
        async def reset(self):
            self.entries = []

        @tool
        async def slow(self):
            await asyncio.sleep(0.05)
            self.entries.append("slow")

        @tool
        def quick(self):
            self.entries.append("quick")

    [environment] = start(factory=Log)
    say(environment, call("slow") + call("quick") + call("slow"))
    assert environment.instance.entries == ["slow", "quick", "slow"]


def test_plain_resets_take_turns():
    events = []

    class Seeded:
        def reset(self):
            events.append("seed")
            time.sleep(0.01)
            events.append("draw")

    start(factory=Seeded, count=3)
    assert events == ["seed", "draw"] * 3


def test_an_environment_keeps_its_thread_even_after_an_endless_loop():
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self):
            self.connection.execute("create table t as select 4")

        @tool
        def spin(self):
            for _ in itertools.count():
                pass

        def get_reward(self):
            return self.connection.execute("select * from t").fetchone()[0]

    [environment] = start(factory=Database, tool_timeout=0.3)
    assert say(environment, call("spin")).failed_calls == 1
    assert environment.reward() == 4


def test_a_query_that_is_stuck_costs_only_its_own_episode(caplog):
    release = threading.Event()

    class Database:
        def reset(self):
            self.connection = sqlite3.connect(":memory:")
            self.connection.create_function("wait", 0, release.wait)

        @tool
        def stuck(self):
            self.connection.execute("select wait()")

        @tool
        def count(self):
            return self.connection.execute("select 4").fetchone()[0]

        def get_reward(self):
            return self.count()

    one, other = start(factory=Database, count=2, tool_timeout=0.2)
    try:
        assert say(one, call("stuck") + call("count")).failed_calls == 2
        assert (one.reward(), other.reward()) == (None, 4)
    finally:
        release.set()
    assert [record.key for record in caplog.records] == [
        "tool-timed-out",
        "reward-after-stuck-call",
    ]


def test_a_tool_that_hides_its_need_for_the_main_thread_gets_a_warning(caplog):
    connection = sqlite3.connect(":memory:")

    @tool
    def careful():
        try:
            connection.execute("select 1")
        except sqlite3.Error as error:
            return {"error": str(error)}

    say(*start([careful]), call("careful"))
    assert "check_same_thread=False" in caplog.text


@pytest.mark.parametrize("fix", ["check_same_thread=False", "Leave out the signal"])
def test_a_tool_that_needs_the_main_thread_is_the_users_to_fix(fix):
    connection = sqlite3.connect(":memory:")

    @tool
    def bound():
        if "signal" in fix:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        connection.execute("select 1")

    with pytest.raises(InputError, match=fix):
        say(*start([bound]), call("bound"))


@pytest.mark.parametrize("name", ["waits", "awaits", "blocks_the_loop", "waits_in_a_thread"])
def test_a_tool_that_hangs_holds_up_no_later_call(name, caplog):
    release = threading.Event()

    def waits():
        release.wait()

    async def awaits():
        await asyncio.Event().wait()

    async def blocks_the_loop():
        release.wait()

    async def waits_in_a_thread():
        await asyncio.to_thread(release.wait)

    async def works():
        return "fine"

    tools = [*map(tool, (waits, awaits, blocks_the_loop, waits_in_a_thread, works)), add]
    *hanging, other = start(tools, count=4, tool_timeout=0.3)
    futures = [each.respond(*turn(each, call(name))) for each in hanging]
    try:
        assert contents(say(other, call("works"))) == ["fine"]
        for future in futures:
            assert "did not finish in 0.3 seconds" in contents(future.result(PATIENCE))[0]
        assert contents(say(hanging[0], call("works") + call("add", a=1, b=1))) == ["fine", "2"]
    finally:
        release.set()
    assert [record.key for record in caplog.records] == ["tool-timed-out"]


def test_calls_that_hang_do_not_hold_up_the_exit():
    program = """
import asyncio, contextlib, time
from mlxtune.user_code.threads import TimeLimitError
from mlxtune.user_code.worker import Worker
async def blocks():
    time.sleep(1e6)
for hangs in (lambda: time.sleep(1e6), lambda: asyncio.to_thread(time.sleep, 1e6), blocks):
    with contextlib.suppress(TimeLimitError):
        Worker(0.1).call(hangs)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=PATIENCE).returncode == 0


def test_a_debugger_still_works_after_a_call_is_stuck():
    program = """
import contextlib, sys, time
from mlxtune.user_code.threads import TimeLimitError
from mlxtune.user_code.worker import Worker
with contextlib.suppress(TimeLimitError):
    Worker(0.1).call(lambda: time.sleep(1e6))
sys.settrace(lambda *_: None)
(lambda: None)()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=PATIENCE).returncode == 0


def test_the_threads_of_episodes_end_with_them():
    before = set(threading.enumerate())
    episodes = start(factory=Counter, count=4)
    for index in range(4):
        say(episodes[index], call("increase", by=1) + call("increase", by="x"))
    made = set(threading.enumerate()) - before
    assert len(made) >= 4
    del episodes
    for thread in made:
        thread.join(5)
        assert not thread.is_alive()


@pytest.mark.parametrize("unit", ["x", b"x", [0]])
def test_a_huge_result_is_cut_with_one_warning(unit, caplog):
    @tool
    def dump():
        return unit * (10**7 if unit == [0] else 10**8)

    response = say(*start([dump], max_seq_length=100), call("dump") * 2)
    kept = str(unit * 100)[:100]
    assert contents(response) == [f"{kept}\n[Cut: only the first 100 characters are shown.]"] * 2
    assert response.failed_calls == 0
    assert [record.key for record in caplog.records] == ["result-cut"]


def test_results_become_text():
    results = [
        [{"type": "image", "image": 0}],
        "\ud800",
        [{"type": "text", "text": "a"}],
        [1],
        None,
    ]

    @tool
    def give():
        return results.pop()

    [environment] = start([give])
    assert contents(say(environment, call("give") * 4)) == ["None", "[1]", "a", "?"]
    with pytest.raises(InputError, match="returned an image"):
        say(environment, call("give"))


def test_what_a_tool_prints_stays_off_standard_output(capsys):
    @tool
    def plain():
        print("plain")

    @tool
    async def awaited():
        print("awaited")

    [environment] = start([plain, awaited])
    say(environment, call("plain"))
    say(environment, call("awaited"))
    print("result")
    assert capsys.readouterr() == ("result\n", "plain\nawaited\n")


def test_step_answers_every_reply_and_its_rewards_add_up():
    [game] = start(factory=Game, row={"word": "cat", "prompt": "Guess."})
    assert (game.is_dialogue, game.schemas, game.reward()) == (True, None, None)
    assert say(game, "<think>Hm.</think>dog") == Response([{"role": "user", "content": "Not dog."}])
    assert contents(say(game, call("close"))) == [f"Not {call('close')}."]
    assert say(game, "cat") == Response([], is_done=True)
    assert game.reward() == 0.5


def test_a_step_that_returns_text_is_a_tool_as_in_trl():
    class Walker:
        def reset(self):
            pass

        @tool
        def step(self) -> str:
            return "walked"

    [walker] = start(factory=Walker)
    assert not walker.is_dialogue
    assert contents(say(walker, call("step"))) == ["walked"]


def test_a_column_chooses_among_several_factories():
    environments = Environments(Config(objective="grpo"), None, {"a": Counter, "b": Game})
    started = environments.start([case(environment="b", word="cat"), case(environment="a")])
    assert [type(each.instance) for each in started] == [Game, Counter]
    with pytest.raises(InputError, match=r"rows.jsonl:7 is 'c'.*: a, b"):
        environments.start([case(environment="c")])


@pytest.mark.parametrize("method", ["reset", "step", "get_reward"])
@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("raise SystemExit(3)", r"env.py:Env.{} failed on rows.jsonl:7: SystemExit: 3 \(line 7\)"),
        ("return {1}", r"Env.{} returned \{{1\}} for rows.jsonl:7. It should return"),
        ("while True: pass", r"Env.{} did not finish in 0.2 seconds on rows.jsonl:7"),
    ],
)
def test_a_fault_of_the_environment_is_the_users_to_fix(tmp_path, method, body, told):
    (tmp_path / "env.py").write_text(
        "class Working:\n"
        "    def reset(self): pass\n"
        "    def step(self, reply): return '', 0, True\n"
        "    def get_reward(self): return 0\n"
        f"class Env(Working):\n    def {method}(self, *_):\n        {body}\n"
    )
    with pytest.raises(InputError, match=told.format(method)):
        [environment] = start(environment=f"{tmp_path}/env.py:Env", tool_timeout=0.2)
        say(environment, "Hello")
        environment.reward()


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({"tools": [lambda x: x]}, "<lambda> cannot be described to the model"),
        ({"tools": [spaced]}, "Remove the spaces after Args:"),
        ({"tools": [add, add]}, "Two tools are named add"),
        ({"tools": add}, "should be a list of functions"),
        ({"factory": Counter()}, "Pass the class itself"),
        ({"factory": dict}, "has no method reset"),
        ({"factory": Counter, "environment": "env.py:Env"}, "but not both"),
        ({"environment": "Env"}, "Write it as FILE.py:CLASS"),
        ({"environment": f"{__file__}:Nothing"}, "has no class Nothing"),
    ],
)
def test_what_cannot_serve_is_refused_at_once(given, told):
    with pytest.raises(InputError, match=told):
        start(**given, count=0)


def test_a_tool_and_a_reward_of_one_file_share_their_state(tmp_path):
    (tmp_path / "both.py").write_text(
        "calls = []\n"
        "def note():\n    'Note it.'\n    calls.append(1)\n"
        "def noted(completions):\n    return [len(calls)]\n"
    )
    environments = Environments(Config(objective="grpo", tools=[f"{tmp_path}/both.py:note"]))
    name = f"{tmp_path}/../{tmp_path.name}/both.py:noted"
    [grader] = find_graders([name], files=environments.files)
    [environment] = environments.start([case()])
    say(environment, call("note") * 2)
    assert grader.score([Episode.of_answer(case(), turn(environment, "Done.")[1])]) == [2]
