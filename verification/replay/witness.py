"""The rules, checked against what a program shows of itself and what the public API reports.

What the store gave to a place binds every later run. What the program made of a race, such as a
timeout or a winner, is tentative at first: a crash may come before anything has recorded it. It
binds once the handler has left memory, or once the same branch has got a new step's result.
"""

import asyncio
import re
import time
import zlib
from collections import Counter, defaultdict
from contextlib import nullcontext
from itertools import count

from sluicegate import DoNotRetry, Retry, StepFailed, TaskFailed, step

RULES = {
    "changed": "a place sees again what it has seen",
    "skipped": "a replay reaches every place that an earlier run reached",
    "repeated": "no recorded work is repeated",
    "mismatched": "each result of a map belongs to its input",
    "taken twice": "no signal is taken twice",
    "lost": "no signal is lost",
    "resubmitted": "a wake repeats no submit",
    "output": "each chunk is in the output, and once in an attempt",
    "abandoned": "a handler that returns waits for its steps",
    "cancelled": "a wait runs no `except CancelledError`",
    "uncleaned": "a handler that leaves memory runs its `finally` blocks",
    "early": "no delay, backoff or timeout ends before its time",
    "differs": "a program with no race ends as it does in memory",
    "unanswered": "an asker gets the reply to its own request",
    "unpatched": "`patched` is true for code that has always had it",
    "hung": "the task ends",
    "held": "the task is never held",
    "error": "no error comes but those that the program raises",
}

FAILURES = (StepFailed, DoNotRetry, TaskFailed, ExceptionGroup)
MOST_RUNS = 500
STEP_RETRIES = 2
CLOCK_ERROR = 0.002  # In seconds.


class Declined(Exception):
    pass


def plain(text):
    """Each run of some work numbers its result, and a crash may rightly change that number."""
    return re.sub(r"#\d+", "", text)


def is_odd(value):
    return zlib.crc32(repr(value).encode()) % 2


class Witness:
    def __init__(self, program, random, note, clock):
        self.program, self.random, self.note, self.clock = program, random, note, clock
        self.violation = None  # The first rule that was broken, and how.
        self.signals = program.signals()
        self.runs = []
        self.has_retried = self.is_repaired = False
        self.deadlines = {}
        self.on_sight = lambda: None
        self._seen = {}
        self._stored = set()  # What these places saw outlasts a failed attempt too.
        self._tentative = {}  # By place, the branch that saw it.
        self._reached = set()
        self._times_run = Counter()
        self._steps_begun, self._steps_begun_lately = set(), set()
        self._children_begun = set()
        self._children = defaultdict(set)
        self._finished, self._answered = set(), set()
        self._submits = {}
        self._tries = Counter()  # Of this attempt, less one for each crash, which may lose a try.
        self._next_tries, self._stumbles = {}, Counter()
        self.replies = set()  # The requests that the handler has answered.

    def broke(self, rule, detail):
        if not self.violation:
            self.violation = rule, detail
            self.note(f"BREAKS the rule that {RULES[rule]}: {detail}")

    def begin(self, ctx, has_restarted):
        last = self.runs[-1] if self.runs else None
        endings = ("raised", "returned") if self.program.has_a_failing_child() else ("raised",)
        if last and last.ending in endings:
            self._retry()
        elif last and last.open_blocks and not last.was_cut_off:
            self.broke("uncleaned", f"{sorted(last.open_blocks)} of run {last.number}")
        self._tentative.clear()
        self._steps_begun_lately.clear()
        self.runs.append(run := Run(self, ctx, len(self.runs) + 1))
        run.has_restarted = has_restarted
        self.note(f"run {run.number} begins, in attempt {ctx.attempt}")
        if run.number > MOST_RUNS:
            self.broke("hung", f"it has run {MOST_RUNS} times")
        return run

    def node_ended(self):
        for place in self._tentative:
            del self._seen[place]
            self._reached.discard(place)
        self._tentative.clear()
        self._steps_begun -= self._steps_begun_lately
        self._tries -= Counter(self._tries.keys())
        self._next_tries.clear()
        self._children_begun.clear()
        if self.runs:
            self.runs[-1].was_cut_off = True

    def repaired(self, kept):
        """A retry by hand may have forgotten every call but these steps."""
        self.is_repaired = True
        self._stored &= kept
        self._answered = kept
        self._children.clear()
        self._retry()

    def _retry(self):
        """A retry runs again what failed or was cut short, so its races may go another way."""
        self.has_retried = True
        self._seen = {place: self._seen[place] for place in self._stored}
        self._tentative = {p: b for p, b in self._tentative.items() if p in self._seen}
        self._reached.clear()
        self._steps_begun.clear()
        self._tries.clear()
        self._next_tries.clear()
        self._children_begun.clear()

    def saw(self, place, text, *, is_stored=False, outlasts_a_retry=False):
        is_new = place not in self._seen
        self.note(f"  {place} sees {text}{'' if is_new else ' (again)'}")
        if self._seen.setdefault(place, text) != text:
            self.broke("changed", f"{place} saw {self._seen[place]}, and now sees {text}")
        self._reached.add(place)
        if outlasts_a_retry:
            self._stored.add(place)
        if is_new:
            branch = asyncio._get_running_loop() and asyncio.current_task()
            if not is_stored:
                self._tentative[place] = branch
            elif place.startswith("step"):
                self._tentative = {p: b for p, b in self._tentative.items() if b is not branch}
            self.on_sight()

    def time_is_up(self, place):
        if (left := self.deadlines[place] - self.clock()) > CLOCK_ERROR:
            self.broke("early", f"{place} had {left:.4f} s left")

    def answered(self, names):
        self._answered.update(names)

    def begin_step(self, name):
        if name in self._steps_begun:
            self.broke("repeated", f"{name} runs again, with no crash that could have lost it")
        self._steps_begun.add(name)
        self._steps_begun_lately.add(name)
        return self._begin_work(name)

    def begin_try(self, name, backoff, stumbles):
        """With `stumbles`, the step asks for all its retries before it does its work."""
        self._tries[name] += 1
        if self._tries[name] > 1 + STEP_RETRIES:
            self.broke("repeated", f"{name} is tried more often than its retries allow")
        if (left := self._next_tries.get(name, 0) - self.clock()) > CLOCK_ERROR:
            self.broke("early", f"the backoff of {name} had {left:.4f} s left")
        self._next_tries[name] = self.clock() + backoff
        if not stumbles:
            self._steps_begun.discard(name)
        elif self._stumbles[name] < STEP_RETRIES:
            self._stumbles[name] += 1
            self.note(f"  {name} asks for another try")
            raise Retry(backoff)

    def begin_child(self, name, id):
        self._children[name].add(id)
        if len(self._children[name]) > (2 if name.endswith("twin") else 1):
            self.broke("repeated", f"{name} is started as another task")
        if id in self._children_begun:
            self.broke("repeated", f"{name} runs again, with no crash that could have lost it")
        self._children_begun.add(id)
        return self._begin_work(name)

    def _begin_work(self, name):
        if name in self._answered:
            self.broke("repeated", f"{name} runs again, after the handler got its outcome")
        self._times_run[name] += 1
        self.note(f"  {name} runs")
        return f"{name}#{self._times_run[name]}"

    def end_work(self, job, result):
        name, _, failure = job
        self._finished.add(name)
        if failure == "refuses":
            raise DoNotRetry(result)
        if failure == "raises" or (failure and not self.has_retried):
            raise Declined(result)
        return result

    def submitted(self, place, attempt, id):
        self.note(f"  {place} is {id}")
        if (first := self._submits.setdefault((place, attempt), id)) != id:
            self.broke("resubmitted", f"{place} was {first}, and is now {id}")

    def returned(self, run):
        if missed := self._reached - run.seen.keys():
            self.broke("skipped", f"run {run.number} returned without {sorted(missed)}")

    def asked(self, signal, reply):
        """A plain receive answers with nothing, and so does a task that has ended."""
        if reply != f"re {signal}" and (reply is not None or signal in self.replies):
            self.broke("unanswered", f"{signal} got {reply}")

    def gave_up(self, task):
        waiting = task.waiting
        is_for_a_signal = waiting and waiting.reason == "signal" and waiting.detail in self.signals
        self.broke("lost" if is_for_a_signal else "hung", f"it is {task.state}, with {waiting}")

    def ended(self, task, chunks, mails):
        """Returns all that a program with no race must agree on."""
        run, error = self.runs[-1], task.error and task.error.type
        if error not in (None, "Declined", "DoNotRetry", "TaskFailed", "ExceptionGroup"):
            self.broke("error", f"the task failed with {task.error}")
        for (attempt, value), times in Counter((c.attempt, c.value) for c in chunks).items():
            if times > 1:
                self.broke("output", f"attempt {attempt} has {value} {times} times")
        values = {chunk.value for chunk in chunks}
        if missing := run.emits - values:
            self.broke("output", f"{sorted(missing)} is missing")
        for place, times in Counter(mails).items():
            if times > task.attempt:
                self.broke("resubmitted", f"{place} made {times} tasks in {task.attempt} attempts")
        if not error and (unfinished := run.unawaited.keys() - self._finished):
            self.broke("abandoned", f"{sorted(unfinished)} never finished")
        return {
            **{place: plain(text) for place, text in run.seen.items()},
            "the ending": (task.state.value, task.result, error),
            "the output": sorted(values),
            "the submits": sorted(set(mails)),
        }

    def describe(self, value):
        match value:
            case list():
                return f"[{', '.join(map(self.describe, value))}]"
            case ExceptionGroup():
                return f"ExceptionGroup{self.describe([*value.exceptions])}"
            case TaskFailed():
                return f"TaskFailed({value.task.error.message})"
            case StepFailed() | DoNotRetry():
                return f"{type(value).__name__}({value}, from {value.__cause__!r})"
            case TimeoutError():
                return "TimeoutError"
            case BaseException():
                self.broke("error", f"the handler got {value!r}")
        return str(value)


class Run:
    """One call of the handler, from its first line. The program knows it as `run`."""

    def __init__(self, witness, ctx, number):
        self._witness, self._ctx, self.number = witness, ctx, number
        self.ending = None
        self.has_restarted = False
        self.was_cut_off = False
        self.seen, self.unawaited = {}, {}
        self.emits, self.open_blocks = set(), set()
        self._taken = {}
        self._ended = Counter()

    def __enter__(self):
        return self

    def __exit__(self, _, error, __):
        witness = self._witness
        if error is None:
            self.ending = "returned"
            witness.returned(self)
        elif isinstance(error, Exception):
            self.ending = "raised"
            witness.describe(error)
            if not isinstance(error, FAILURES):
                witness.broke("error", f"the handler raised {error!r}")
        else:
            self.ending = f"left ({self._ctx.stop_reason})"
            if isinstance(error, asyncio.CancelledError):
                self.cancelled("the handler")
                if not self._ctx.stop_reason:
                    witness.broke("error", "the handler was cancelled, though nobody asked")
        witness.note(f"run {self.number} {self.ending}{f': {error!r}' if error else ''}")

    def see(self, place, value, **how):
        """A branch that outlives its handler, or sees a shutdown, shows nothing that must last."""
        if self.ending or (self._ctx.stop_reason in ("shutdown", "lost") and not how):
            return None
        text = self.seen[place] = self._witness.describe(value)
        self._witness.saw(place, text, **how)
        if isinstance(value, TimeoutError) or place.startswith(("delay", "last")):
            self._witness.time_is_up(place)
        return plain(text)

    def got(self, place, outcome):
        if not self.ending:
            self._witness.answered([place])
        return self.see(place, outcome, is_stored=True, outlasts_a_retry=True)

    def mapped(self, place, jobs, results):
        names = [name for name, *_ in jobs]
        texts = [self._witness.describe(each) for each in results]
        if len(names) != len(texts) or any(n not in t for n, t in zip(names, texts, strict=True)):
            self._witness.broke("mismatched", f"{names} gave {texts}")
        self._witness.answered(names)
        return self.got(place, sorted(texts))

    def took(self, place, signal):
        if (first := self._taken.setdefault(signal, place)) != place:
            self._witness.broke("taken twice", f"{first} and {place} both took {signal}")
        return self.see(place, signal, is_stored=True)

    def listen(self, task):
        task.add_done_callback(lambda _: task.cancelled() or task.exception())

    def replied(self, signal, _):
        self._witness.replies.add(signal)

    def patched(self, place, is_patched):
        if not is_patched:
            self._witness.broke("unpatched", place)
        return self.see(place, is_patched)

    def until_all_taken(self, name):
        """Places for more receives. If a signal was lost, the last of them waits for ever."""
        wanted = {f"{name}:{number}" for number in range(self._witness.signals[name])}
        for number in count():
            if self._witness.is_repaired or wanted <= self._taken.keys():
                return
            yield f"rest-{name}{number}"

    def ended(self, branch, among):
        self._ended[among] += 1
        self.see(branch, f"rank {self._ended[among]}")

    def emitted(self, place, _):
        self.emits.add(place)
        self._witness.note(f"  {place} is emitted")

    def submitted(self, place, submission):
        self._witness.submitted(place, self._ctx.attempt, submission.task.id)

    def timer(self, place, seconds):
        self._witness.deadlines.setdefault(place, self._witness.clock() + seconds)
        return seconds

    def keep(self, place, task):
        self.unawaited[place] = task

    def opened(self, place):
        self.open_blocks.add(place)

    def closed(self, place):
        self.open_blocks.remove(place)

    def cancelled(self, place):
        if self._ctx.stop_reason == "wait":
            self._witness.broke("cancelled", f"{place} got a CancelledError")

    def set(self, items):
        return _Set(items, self._witness.random)

    def in_tries(self, work, job, backoff):
        """`work` as a `@step`. Only a job that always raises is retried for its own error."""
        stumbles = job[2] != "raises"

        def try_blocking(*arguments) -> str:
            self._witness.begin_try(job[0], backoff, stumbles)
            return work(*arguments)

        async def try_async(*arguments) -> str:
            return await try_blocking(*arguments)

        function = try_blocking if work == self.work_blocking else try_async
        retry_on = () if stumbles else Declined
        uses = "shared" if job[0][-1] in "13579" else None
        return step(function, retries=STEP_RETRIES, backoff=backoff, retry_on=retry_on, uses=uses)

    begin = nullcontext

    async def work(self, job, x=None) -> str:
        result = self._witness.begin_step(job[0])
        if job[1]:
            await asyncio.sleep(job[1])
        return self._witness.end_work(job, result)

    def work_blocking(self, job, x=None) -> str:
        result = self._witness.begin_step(job[0])
        time.sleep(job[1])
        return self._witness.end_work(job, result)


class _Set(set):
    """A set whose order is new in each run, as it is in a process with another hash seed."""

    def __init__(self, items, random):
        super().__init__(items)
        self._order = random.sample(items, len(items))

    def __iter__(self):
        return iter(self._order)
