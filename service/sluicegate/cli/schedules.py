"""The commands about schedules."""

import shlex
from typing import Any

import click

from sluicegate.cli import display
from sluicegate.cli.exits import Exit, Failure
from sluicegate.cli.flags import flags_for, input_flags, pop_value
from sluicegate.cli.remote import Remote, command, if_in_doubt, watch_option
from sluicegate.models.names import new_id
from sluicegate.models.schedules import SCHEDULE_OPTIONS, ScheduleStatus

_name = click.argument("name")
_HOLDS = {
    "last_run": "held up by its last run",
    "capacity": "held up by a full queue",
    "undeclared": "declared by no live node",
}


@command("schedules")
@click.option("--group", help="Only this group's.")
@click.option("--after", metavar="NAME", help="Start after this name.")
@click.option("--limit", type=click.IntRange(1), help="At most this many.")
def schedules(remote: Remote, **filters: Any) -> None:
    """List the schedules by name, each with its next and last runs in local time.

    \b
    Example:
      sluicegate schedules --group acme --json
    """
    remote.print_all(remote.connect().schedules(**filters), _row, "There are no such schedules.")


@command("set-schedule")
@_name
@click.argument("kind", required=False)
@input_flags()
@flags_for(SCHEDULE_OPTIONS, show_default=True)
def set_schedule(remote: Remote, name: str, kind: str | None, **options: Any) -> None:
    """Store a schedule, in place of any with this NAME.

    With no KIND, its tasks go to the default handler.

    \b
    Example:
      sluicegate set-schedule digest:acme digest --text acme --cron "0 9 * * *"
    """
    input = pop_value(options, "input", "--input")
    remote.print_all([remote.connect().set_schedule(name, kind, input, **options)], _row)


@command("remove-schedule")
@_name
def remove_schedule(remote: Remote, name: str) -> None:
    """Delete a schedule. Its tasks stay.

    Exits with 4 if there was none, and with 5 if a live node declares it.

    \b
    Example:
      sluicegate remove-schedule digest:acme
    """
    if not remote.connect().remove_schedule(name):
        raise Failure(f"no schedule has the name {name!r}", Exit.NOT_FOUND)


@command("pause-schedule")
@_name
def pause_schedule(remote: Remote, name: str) -> None:
    """Stop a schedule's ticks on every node, until it is resumed.

    \b
    Example:
      sluicegate pause-schedule digest:acme
    """
    remote.print_all([remote.connect().pause_schedule(name)], _row)


@command("resume-schedule")
@_name
def resume_schedule(remote: Remote, name: str) -> None:
    """Let a paused schedule tick again, from now on.

    \b
    Example:
      sluicegate resume-schedule digest:acme
    """
    remote.print_all([remote.connect().resume_schedule(name)], _row)


@command("run-schedule")
@_name
@click.option("--id", "task_id", help="With the same id, asking again is harmless.")
@watch_option
def run_schedule(remote: Remote, name: str, task_id: str | None, watch: bool) -> Exit:
    """Submit a schedule's task now, and print its id.

    Exits with 5, and submits nothing, if the schedule's last run is unfinished.

    \b
    Example:
      sluicegate run-schedule digest:acme --watch
    """
    chosen = new_id() if task_id is None else task_id
    with if_in_doubt(f"the task may be stored; ask again with --id {shlex.quote(chosen)}"):
        submission = remote.connect().run_schedule(name, id=chosen)
    task, accepted = submission.task, submission.accepted or task_id is None
    if not submission.accepted and task.id != chosen.strip():
        raise Failure(f"its last run, {task.id}, is still {display.standing(task)}", Exit.CONFLICT)
    return remote.print_submitted(task, accepted=accepted, watch=watch)


def _row(schedule: ScheduleStatus) -> dict[str, str]:
    run, held_by = schedule.last_run, schedule.held_by or ""
    states = ["paused" * schedule.paused, _HOLDS.get(held_by, held_by)]
    cron = schedule.cron and f"{schedule.cron} ({schedule.timezone})"
    return {
        "NAME": schedule.name,
        "KIND": schedule.kind,
        "GROUP": schedule.group or "",
        "WHEN": cron or f"every {schedule.every:,.10g} s",
        "NEXT": display.local_time(schedule.next_at),
        "STATE": ", ".join(filter(None, states)),
        "SKIPPED": f"{schedule.skipped:,}" if schedule.skipped else "",
        "LAST": f"{display.local_time(run.at)} {run.state or 'pruned'}" if run else "",
        "TASK": run.task if run else "",
    }
