-- A commit is one statement, which inserts its commands into this view. It hands each to the view
-- of its name, where the rule is a trigger that adds one row to `results`. Python's sqlite3 lets go
-- of the GIL for a whole statement, so the event loop runs all the while.
--
-- A view with a trigger is also how one rule calls another: each row inserted is one call. All of
-- this is TEMP, so it belongs to one connection, and two releases can use one file.
--
-- A call with SELECT makes a temporary table even when it has no row. So where every commit passes,
-- a rule calls with VALUES, and the callee's WHEN decides.

CREATE TEMP VIEW command (rule, node, now, body) AS SELECT NULL, NULL, NULL, NULL;
CREATE TEMP TABLE results (result TEXT);
CREATE TEMP TABLE this_commit (now);
INSERT INTO this_commit VALUES (NULL);

CREATE TEMP TRIGGER begin_commit INSTEAD OF INSERT ON command WHEN new.rule = 'begin' BEGIN
    DELETE FROM results;
    UPDATE this_commit SET now = new.now;
END;
{CALL_EACH_RULE}