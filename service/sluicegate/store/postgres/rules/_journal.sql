-- Notes a change to a task's journal, which it makes if there is none. Returns the change's number.
CREATE FUNCTION rules.note_change(task bigint, bytes bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    change bigint;
    noted text := rules.note_news();
BEGIN
    UPDATE sluicegate.journals SET changes = changes + 1, size = size + bytes + {ROW_BYTES}
    WHERE seq = task RETURNING changes INTO change;
    IF NOT FOUND THEN
        INSERT INTO sluicegate.journals (seq, changes, size) VALUES (task, 1, bytes + {ROW_BYTES});
        UPDATE sluicegate.live SET has_journal = true WHERE seq = task;
    END IF;
    RETURN coalesce(change, 1);
END $$;

-- A task that has made progress since its node last died is unlikely to have been the cause.
CREATE FUNCTION rules.forget_crashes(task bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.live SET crashes = 0, blockers = blockers & ~{SUSPECT}
    WHERE seq = task AND crashes > 0;
END $$;

-- Makes a record done, and wakes its task if that was parked to wait for it.
CREATE FUNCTION rules.complete(task bigint, its_name text, its_number integer, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    latest bigint := rules.note_change(task, 0);
    parked_claim integer;
BEGIN
    UPDATE sluicegate.records SET ended_at = now, change = latest
    WHERE (seq, name, number) = (task, its_name, its_number) RETURNING awaited_by INTO parked_claim;
    PERFORM rules.wake(task, parked_claim, now);
END $$;

CREATE FUNCTION rules.wake(task bigint, parked_claim integer, now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.live SET run_at = now WHERE seq = task AND claim = parked_claim
        AND wait_reason IS NOT NULL AND verdict IS NULL AND blockers & ({TIME} | {TREE}) > 0;
    IF FOUND THEN
        PERFORM rules.unblock(ARRAY[task], {TIME} | {TREE});
    END IF;
END $$;

-- Each ancestor keeps its own count, so that a task which starts afresh knows what to take off.
CREATE FUNCTION rules.count_descendants(task bigint, growth bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WHILE task IS NOT NULL AND growth <> 0 LOOP
        UPDATE sluicegate.journals SET descendants = greatest(descendants + growth, 0)
        WHERE seq = task;
        task := (SELECT parent FROM sluicegate.tasks WHERE seq = task);
    END LOOP;
END $$;
