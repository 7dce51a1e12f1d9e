"""Makes a release that does not exist: today's package, with the sorts of change that one may have.

It has today's format. Its rule for new tasks is changed: one with the note "needs approval" gets a
new blocker, which only its own Advance takes off, once that note is gone.
"""

import re
import shutil

from tests.support.releases import TODAY, Release

NEEDS_APPROVAL = "needs approval"
APPROVAL = 2**20

_IS_MARKED = f"""note = '"{NEEDS_APPROVAL}"'"""
_SQLITE_RULES = f"""
CREATE TEMP TRIGGER ask_for_approval AFTER INSERT ON main.live BEGIN
    UPDATE live SET blockers = blockers | {APPROVAL}
    WHERE seq = new.seq AND (SELECT {_IS_MARKED} FROM tasks WHERE seq = new.seq);
END;

CREATE TEMP TRIGGER advance_approved INSTEAD OF INSERT ON command WHEN new.rule = 'advance' BEGIN
    INSERT INTO unblock (seq, blocker) SELECT seq, {APPROVAL} FROM live
    WHERE blockers & {APPROVAL} AND (SELECT note FROM tasks WHERE seq = live.seq) IS NULL;
END;
"""
_POSTGRES_RULES = f"""
CREATE FUNCTION rules.admit(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    admitted json := rules.admit_as_before(me, body, now);
BEGIN
    UPDATE sluicegate.live SET blockers = blockers | {APPROVAL} WHERE seq IN (
        SELECT seq FROM sluicegate.tasks WHERE accepted_at = now AND {_IS_MARKED}
    );
    RETURN admitted;
END $$;

CREATE FUNCTION rules.advance(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.unblock(array(
        SELECT seq FROM sluicegate.live JOIN sluicegate.tasks USING (seq)
        WHERE blockers & {APPROVAL} <> 0 AND note IS NULL
    ), {APPROVAL});
    RETURN rules.advance_as_before(me, body, now);
END $$;
"""


def build(folder):
    release = Release(folder)
    shutil.copytree(TODAY.package, release.package)
    store = release.package / "store"
    for dialect, rules in [("sqlite", _SQLITE_RULES), ("postgres", _POSTGRES_RULES)]:
        (store / dialect / "rules/with_approval.sql").write_text(rules)
    for rule in ("admit", "advance"):
        path = store / f"postgres/rules/{rule}.sql"
        _replace(path, rf"FUNCTION rules\.{rule}\(", f"FUNCTION rules.{rule}_as_before(")
    return release


def _replace(path, pattern, replacement):
    text, changes = re.subn(pattern, replacement, path.read_text())
    assert changes == 1, f"{path} no longer has {pattern}"
    path.write_text(text)
