"""Seeded random handlers: a tree of statements, and its Python source.

Every statement has a name, which is both its place in the program and the name of its durable
call. `x` is the last value that a branch saw. It decides each `if` and is passed to steps, so a
value that changes on a replay changes what the program does next.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from random import Random

# Each kind of statement, with how often it is picked.
CALLS = {
    "step": 6,
    "child": 2,
    "map": 2,
    "receive": 4,
    "delay": 3,
    "emit": 2,
    "submit": 1,
    "sleep": 1,
    "expiry": 1,
    "cancel": 1,
    "set_loop": 1,
    "unawaited": 1,
    "patched": 1,
    "should_restart": 1,
}
BLOCKS = {
    "if": 2,
    "try": 2,
    "finally": 2,
    "spawn": 1,
    "timeout": 3,
    "wait_for": 2,
    "gather": 3,
    "task_group": 2,
    "semaphore": 2,
    "wait": 4,
    "as_completed": 2,
}
# These change how other statements are written.
TRAITS = (
    "errors",
    "retries",
    "shared_signals",
    "sets",
    "any_start_order",
    "slow_cleanup",
    "tries",
    "requests",
    "restart",
)
FEATURES = (*CALLS, *BLOCKS, *TRAITS)

CONCURRENT = {"gather", "task_group", "semaphore", "wait", "as_completed"}
_ONLY_RACES = {"cancel", "wait", "as_completed", "shared_signals", "should_restart"}
_ONLY_ASYNC = {*CONCURRENT, "timeout", "wait_for", "sleep", "expiry", "unawaited", "slow_cleanup"}
# A loop over a set has no fixed order, so it could not be in a race that is to come out the same.
_ONLY_OUTERMOST = {"set_loop", "unawaited"}

HARSH = 1_000_000  # From this seed on, programs are larger, and full of races and near ties.
_RACES = (
    "wait",
    "as_completed",
    "receive",
    "errors",
    "retries",
    "shared_signals",
    "timeout",
    "task_group",
)
_SCALES = [0.005, 0.03, 0.1, 0.3]  # Of durations, in seconds.

NEVER = 600  # No trial lasts this many seconds.
SHARED_SIGNALS = ("a", "b")


@dataclass(frozen=True)
class Statement:
    kind: str
    name: str
    options: dict = field(default_factory=dict)
    bodies: tuple[tuple["Statement", ...], ...] = ()


@dataclass(frozen=True)
class Program:
    body: tuple[Statement, ...]
    has_races: bool = False
    is_blocking: bool = False
    is_real: bool = False  # It runs on a real loop, and so its durations are short.
    may_retry: bool = False
    asks: bool = False  # Its signals are sent as requests, and some of its receives answer.
    restarts: bool = False  # Other work and a restart come before its body.

    def statements(self):
        return _walk(self.body)

    def signals(self):
        """How many receives there are for each signal that is ever sent."""
        names = (each.options["signal"] for each in self.statements() if each.kind == "receive")
        return Counter(name for name in names if name != "never")

    def has_a_failing_child(self):
        """A child that fails, and is never asked for its result, fails its parent's attempt."""
        children = (each for each in self.statements() if each.kind in ("child", "spawn"))
        return any(each.options["job"][2] for each in children)

    def source(self):
        return "\n".join(_Writer(self).handler()) + "\n"


def _walk(body):
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from _walk(inner)


def generate(seed, without=()):
    """Of each hundred seeds, one is a plain `def`, and one more is a coroutine on a real loop."""
    return _Generator(seed, set(without)).program()


class _Generator:
    def __init__(self, seed, without):
        self.random = random = Random(f"program {seed}")
        self.is_blocking, self.is_real = seed % 100 == 0, seed % 50 == 0
        self.calls = CALLS | {"sleep": 14} if seed % 7 == 2 else CALLS  # Races of sleeps.
        self.has_races = not self.is_blocking and random.random() < 0.7
        # A program that has few features combines them more often.
        share = random.choice([0.4, 0.6, 0.9])
        features = {each for each in FEATURES if random.random() < share} - without
        features -= set() if self.has_races else _ONLY_RACES
        # A machine's jitter can turn a near tie of a sleep and a timeout that no record covers.
        features -= {"sleep"} if self.is_real else set()
        self.features = {"step"} | features - (_ONLY_ASYNC if self.is_blocking else set())
        self.may_retry = {"errors", "retries"} <= self.features and random.random() < 0.5
        self.room = random.choice([4, 7, 10])
        self.numbers = count(1)
        self.blocks, self.scales, self.is_harsh = BLOCKS, None, seed >= HARSH
        if self.is_harsh:
            self.make_harsh(Random(seed))

    def make_harsh(self, random):
        self.calls, self.blocks = (
            {kind: weight * random.choice([0.2, 1, 1, 4]) for kind, weight in each.items()}
            for each in (self.calls, BLOCKS)
        )
        self.room = random.choice([7, 10, 14])
        self.scales = random.choice([None, [0.005], [0.005, 0.03], [0.001, 0.005, 0.03]])
        if not self.is_blocking:
            self.has_races = True
            self.features |= {each for each in _RACES if random.random() < 0.6}
            self.may_retry = {"errors", "retries"} <= self.features and random.random() < 0.5

    def program(self):
        body = self.body(0, self.may_retry, self.random.randint(1, 4))
        if self.random.random() < 0.8:  # A last wait makes all that came before it replay.
            body += (Statement("delay", "last", {"seconds": self.seconds(0.1)}),)
        # No run orders its timers before its first durable call, and here many nearly tie.
        has_sleeps = any(each.kind == "sleep" for each in _walk(body))
        if self.is_harsh and has_sleeps and body[0].kind != "set_loop":
            body = (Statement("emit", "first"), *body)
        traits = self.has_races, self.is_blocking, self.is_real, self.may_retry
        return Program(body, *traits, "requests" in self.features, self.chance(0.3, "restart"))

    def body(self, depth, may_raise, length=None):
        length = length or (self.random.choice([1, 1, 2, 3]) if self.room > 0 else 1)
        return tuple(self.statement(depth, may_raise) for _ in range(length))

    def statement(self, depth, may_raise):
        self.room -= 1
        is_block = self.room > 0 and depth < 3 and self.random.random() < 0.65 - 0.15 * depth
        weights = self.blocks if is_block and self.features & BLOCKS.keys() else self.calls
        allowed = self.features - _ONLY_OUTERMOST if depth else self.features
        kinds = [each for each in weights if each in allowed]
        [kind] = self.random.choices(kinds, [weights[each] for each in kinds])
        name = f"{kind}{next(self.numbers)}"
        options = self.options(kind, name, may_raise)
        if kind in CONCURRENT:
            bodies = self.random.choice([2, 2, 3])
        else:
            bodies = (kind in BLOCKS) + (kind == "if")
        if kind in CONCURRENT or kind == "spawn":  # An error would race the work beside it.
            may_raise &= self.has_races
        may_raise |= kind == "try"
        inner = tuple(self.body(depth + 1, may_raise) for _ in range(bodies))
        return Statement(kind, name, options, inner)

    def options(self, kind, name, may_raise):
        pick, chance = self.random.choice, self.chance
        match kind:
            case "step" | "child" | "spawn":
                job = self.job(name, may_fail=True)
                options = {
                    "job": job,
                    "is_caught": bool(job[2]) and not (may_raise and chance(0.7)),
                }
                has_tries = kind == "step" and chance(0.5, "tries")
                return options | ({"backoff": self.seconds()} if has_tries else {})
            case "cancel" | "unawaited":
                return {"job": self.job(name)}
            case "map" | "set_loop":
                jobs = [self.job(f"{name}-a", may_fail=kind == "map")]
                jobs += [self.job(f"{name}-{each}") for each in pick(["b", "bc"])]
                is_set = kind == "set_loop" or chance(0.6, "sets")
                if not is_set and chance(0.3):
                    jobs[1:] = [self.job(f"{name}-twin")] * 2
                return {
                    "jobs": jobs,
                    "is_set": is_set,
                    "returns_errors": chance(0.4),
                    "is_caught": bool(jobs[0][2]) and not may_raise,
                }
            case "receive":
                if chance(0.1):
                    return {"signal": "never", "timeout": self.seconds()}
                return {
                    "signal": pick("aab") if chance(0.8, "shared_signals") else name,
                    "timeout": self.seconds() if self.has_races and chance(0.25) else None,
                    "answers": chance(0.6, "requests"),
                }
            case "delay" | "sleep" | "expiry":
                return {"seconds": self.seconds()}
            case "timeout" | "wait_for":
                return {"seconds": self.seconds() if self.has_races else NEVER}
            case "finally":
                return {"seconds": self.seconds(0.01) if chance(0.5, "slow_cleanup") else None}
            case "gather" | "semaphore":
                return {"returns_errors": chance(0.4), "permits": pick([1, 1, 2])}
            case "wait":
                timeout = self.seconds() if chance(0.4) else None
                return {
                    "timeout": timeout,
                    "is_for_first": timeout is None or chance(0.5),
                    "losers": pick(["cancelled", "cancelled and awaited", "awaited"]),
                }
            case "as_completed":
                return {"is_shuffled": chance(0.5, "any_start_order"), "takes_all": chance(0.6)}
        return {}

    def job(self, name, may_fail=False):
        """The input of a step or a child: its name, how long it takes, and how it fails."""
        fails = may_fail and self.chance(0.35, "errors")
        failure = self.random.choice(["raises", "raises at first", "refuses"]) if fails else ""
        return name, self.seconds() if self.chance(0.6) else 0.0, failure

    def seconds(self, about=None):
        about = about or self.random.choice(self.scales or _SCALES)
        return round(about * self.random.uniform(0.5, 1.5) * (0.05 if self.is_real else 1), 5)

    def chance(self, chance, feature="step"):
        return self.random.random() < chance and feature in self.features


def _indented(lines):
    return [f"    {line}" for line in lines]


def _timer(name, seconds):
    return f"run.timer({name!r}, {seconds})"


def _catching(lines, name, errors="FAILURES", verb="see"):
    handle = f"    x = run.{verb}({name!r}, error)"
    return ["try:", *_indented(lines), f"except {errors} as error:", handle]


class _Writer:
    """`run.got` takes what the store gave. `run.see` takes what the program made of that."""

    def __init__(self, program):
        self.program = program
        self.wait = "" if program.is_blocking else "await "
        self.ctx = "ctx.blocking" if program.is_blocking else "await ctx"
        self.work = "run.work_blocking" if program.is_blocking else "run.work"
        # A retry may rightly come to a step with another value, and that would hold the task.
        self.argument = "" if program.may_retry or program.has_a_failing_child() else ", x"

    def handler(self):
        lines = [
            *self.first_life() * self.program.restarts,
            "x = None",
            *self.body(self.program.body),
        ]
        for signal in SHARED_SIGNALS:
            if signal in self.program.signals():
                lines += [
                    f"for place in run.until_all_taken({signal!r}):",
                    f"    run.took(place, {self.ctx}.receive({signal!r}, str))",
                ]
        keyword = "def" if self.program.is_blocking else "async def"
        return [f"{keyword} handler(ctx, service, run):", *_indented([*lines, "return x"])]

    def first_life(self):
        """Leaves what a restart must drop, and receives whose signals it must give back."""
        listeners = [
            f"run.listen(asyncio.create_task(ctx.receive({signal!r})))"
            for signal in self.program.signals()
        ]
        lines = [
            f"{self.ctx}.step('step1', asyncio.sleep, 0, 'stale')",
            f"{self.ctx}.spawn('last', 'child', ('first-child', 0.05, ''))",
            *[*listeners, "await asyncio.sleep(0)"] * (not self.program.is_blocking),
            f"{self.ctx}.restart(True)",
        ]
        return ["if not run.has_restarted:", *_indented(lines)]

    def body(self, body):
        return [
            line
            for each in body
            for line in getattr(self, f"_{each.kind}")(each.name, *each.bodies, **each.options)
        ]

    def _step(self, name, job, is_caught, backoff=None):
        work = f"run.in_tries({self.work}, {job}, {backoff})" if backoff else self.work
        # The name decides, so that a seed's program does not change shape.
        method, begin = ("transaction", "run.begin, ") if name[-1] in "258" else ("step", "")
        call = f"{self.ctx}.{method}({name!r}, {begin}{work}, {job}{self.argument})"
        lines = [f"x = run.got({name!r}, {call})"]
        return _catching(lines, name, verb="got") if is_caught else lines

    def _set_loop(self, name, jobs, **_):
        call = f"{self.ctx}.step(job[0], {self.work}, job)"
        return [f"for job in run.set({jobs}):", f"    run.got(job[0], {call})"]

    def _unawaited(self, name, job):
        return [f"run.keep({name!r}, asyncio.create_task(ctx.step({name!r}, run.work, {job})))"]

    def _child(self, name, job, is_caught):
        return self._spawn(name, (), job, is_caught)

    def _spawn(self, name, body, job, is_caught):
        result = [f"x = run.got({name!r}, {self.wait}{name}.result())"]
        return [
            f"{name} = {self.ctx}.spawn({name!r}, 'child', {job})",
            *self.body(body),
            *(_catching(result, name, verb="got") if is_caught else result),
        ]

    def _cancel(self, name, job):
        return [
            f"{name} = await ctx.spawn({name!r}, 'child', {job})",
            f"x = run.see({name!r}, (await {name}.cancel()).state.value)",
        ]

    def _map(self, name, jobs, is_set, returns_errors, is_caught):
        call = f"{self.ctx}.map({name!r}, 'child', {name}{', return_errors=True' * returns_errors})"
        lines = [
            f"{name} = {f'run.set({jobs})' if is_set else jobs}",
            f"x = run.mapped({name!r}, {name}, {call})",
        ]
        return _catching(lines, name, verb="got") if is_caught else lines

    def _receive(self, name, signal, timeout, answers=False):
        limit = f", timeout={_timer(name, timeout)}" if timeout else ""
        lines = [f"x = run.took({name!r}, {self.ctx}.receive({signal!r}, str{limit}))"]
        if answers:
            lines = [
                f"{name} = {self.ctx}.request({signal!r}, str{limit})",
                f"x = run.took({name!r}, {name}.value)",
                f"run.replied({name}.value, {self.wait}{name}.reply('re ' + {name}.value))",
            ]
        return _catching(lines, name, "TimeoutError") if timeout else lines

    def _patched(self, name):
        return [f"x = run.patched({name!r}, {self.ctx}.patched('feature'))"]

    def _should_restart(self, name):
        return [f"x = run.see({name!r}, ctx.should_restart)"]

    def _delay(self, name, seconds):
        call = f"{self.ctx}.delay({name!r}, {_timer(name, seconds)})"
        return [f"run.see({name!r}, {call})"]

    def _sleep(self, name, seconds):
        return [f"await asyncio.sleep({seconds})"]

    def _emit(self, name):
        return [f"run.emitted({name!r}, {self.ctx}.emit({name!r}))"]

    def _submit(self, name):
        service = "service.blocking" if self.program.is_blocking else "await service"
        return [f"run.submitted({name!r}, {service}.submit('mail', {name!r}))"]

    def _expiry(self, name, seconds):
        lines = [f"async with asyncio.timeout({_timer(name, seconds)}):"]
        lines += ["    await ctx.receive('never')"]
        return _catching(lines, name, "TimeoutError")

    def _if(self, name, then, otherwise):
        return [
            "if is_odd(x):",
            *_indented(self.body(then)),
            "else:",
            *_indented(self.body(otherwise)),
        ]

    def _try(self, name, body):
        return _catching([*self.body(body), f"run.see({name!r}, 'no error')"], name)

    def _finally(self, name, body, seconds):
        return [
            f"run.opened({name!r})",
            "try:",
            *_indented(self.body(body)),
            "except asyncio.CancelledError:",
            f"    run.cancelled({name!r})",
            "    raise",
            "finally:",
            f"    run.closed({name!r})",
            *([f"    await asyncio.sleep({seconds})"] if seconds else []),
        ]

    def _timeout(self, name, body, seconds):
        lines = [f"async with asyncio.timeout({_timer(name, seconds)}):"]
        lines += _indented(self.body(body))
        return _catching([*lines, f"run.see({name!r}, 'in time')"], name, "TimeoutError")

    def _wait_for(self, name, body, seconds):
        lines, [branch] = self._branches(name, [body])
        call = f"await asyncio.wait_for({branch}(x), {_timer(name, seconds)})"
        return [*lines, *_catching([f"x = run.see({name!r}, {call})"], name, "TimeoutError")]

    def _gather(self, name, *bodies, returns_errors, permits, guard=None):
        lines, branches = self._branches(name, bodies, guard)
        arguments = ", ".join(f"{each}(x)" for each in branches)
        arguments += ", return_exceptions=True" * returns_errors
        return [*lines, f"x = run.see({name!r}, await asyncio.gather({arguments}))"]

    def _semaphore(self, name, *bodies, **options):
        gather = self._gather(name, *bodies, **options, guard=f"async with {name}:")
        return [f"{name} = asyncio.Semaphore({options['permits']})", *gather]

    def _task_group(self, name, *bodies):
        lines, branches = self._branches(name, bodies)
        return [
            *lines,
            "async with asyncio.TaskGroup() as group:",
            f"    {name} = [group.create_task(each(x)) for each in [{', '.join(branches)}]]",
            f"x = run.see({name!r}, [each.result() for each in {name}])",
        ]

    def _wait(self, name, *bodies, timeout, is_for_first, losers):
        lines, branches = self._branches(name, bodies)
        options = ", return_when=asyncio.FIRST_COMPLETED" * is_for_first
        options += f", timeout={timeout}" if timeout else ""
        join = f"await asyncio.gather(*{name}, return_exceptions=True)"
        race = [
            f"done, _ = await asyncio.wait({name}{options})",
            f"x = run.see({name!r}, [each.result() if each in done else '-' for each in {name}])",
            *[join] * (losers == "awaited"),
        ]
        lines += self._with_tasks(name, f"[{', '.join(branches)}]", race)
        return lines + [join] * (losers == "cancelled and awaited")

    def _as_completed(self, name, *bodies, is_shuffled, takes_all):
        """Given coroutines, `as_completed` starts them in the order of a set of them."""
        lines, branches = self._branches(name, bodies)
        # Two branches that never wait end in the order that they start, which no record can fix.
        is_shuffled &= sum(any(s.kind == "should_restart" for s in _walk(b)) for b in bodies) < 2
        listed = f"[{', '.join(branches)}]"
        race = [
            f"for number, first in enumerate(asyncio.as_completed({name})):",
            f"    x = run.see(f'{name}-{{number}}', await first)",
            *["    break"] * (not takes_all),
        ]
        return lines + self._with_tasks(name, f"run.set({listed})" if is_shuffled else listed, race)

    def _with_tasks(self, name, branches, lines):
        return [
            f"{name} = [asyncio.create_task(each(x)) for each in {branches}]",
            "try:",
            *_indented(lines),
            "finally:",
            f"    for each in {name}:",
            "        each.cancel()",
        ]

    def _branches(self, name, bodies, guard=None):
        """With races, each branch also sees how many of the others ended before it."""
        is_ranked = self.program.has_races and len(bodies) > 1
        names = [f"{name}_{letter}" for letter in "abc"[: len(bodies)]]
        lines = []
        for branch, body in zip(names, bodies, strict=True):
            inner = [guard, *_indented(self.body(body))] if guard else self.body(body)
            inner += [f"run.ended({branch!r}, among={name!r})"] * is_ranked
            lines += [f"async def {branch}(x):", *_indented([*inner, "return x"])]
        return lines, names
