-- Notes a change to a task's journal, which it makes if there is none.
CREATE TEMP VIEW note_change (seq, bytes) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER note_change INSTEAD OF INSERT ON note_change BEGIN
    INSERT INTO journals (seq, changes, size) VALUES (new.seq, 1, new.bytes + {ROW_BYTES})
    ON CONFLICT (seq) DO UPDATE SET changes = changes + 1, size = size + excluded.size;

    UPDATE live SET has_journal = 1 WHERE seq = new.seq AND NOT has_journal;
END;

-- A task that has made progress since its node last died is unlikely to have been the cause.
CREATE TEMP VIEW forget_crashes (seq) AS SELECT NULL;

CREATE TEMP TRIGGER forget_crashes INSTEAD OF INSERT ON forget_crashes BEGIN
    UPDATE live SET crashes = 0, blockers = blockers & ~{SUSPECT}
    WHERE seq = new.seq AND crashes > 0;
END;

-- Makes a record done, and wakes its task if that was parked to wait for it.
CREATE TEMP VIEW complete (seq, name, number, now) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER complete INSTEAD OF INSERT ON complete BEGIN
    INSERT INTO note_change VALUES (new.seq, 0);

    UPDATE records SET ended_at = new.now,
        change = (SELECT changes FROM journals WHERE seq = new.seq)
    WHERE (seq, name, number) = (new.seq, new.name, new.number);

    INSERT INTO wake SELECT seq, new.now FROM live CROSS JOIN records USING (seq)
    WHERE seq = new.seq AND (name, number) = (new.name, new.number) AND awaited_by = claim
        AND wait_reason IS NOT NULL AND verdict IS NULL AND blockers & ({TIME} | {TREE});
END;

CREATE TEMP VIEW wake (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER wake INSTEAD OF INSERT ON wake BEGIN
    UPDATE live SET run_at = new.now WHERE seq = new.seq;
    INSERT INTO unblock VALUES (new.seq, {TIME} | {TREE});
END;

-- Each ancestor keeps its own count, so that a task which starts afresh knows what to take off.
CREATE TEMP VIEW count_descendants (seq, growth) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER count_descendants INSTEAD OF INSERT ON count_descendants
WHEN new.growth <> 0 BEGIN
    UPDATE journals SET descendants = max(descendants + new.growth, 0) WHERE seq IN (
        WITH RECURSIVE line (seq) AS (
            SELECT new.seq UNION ALL SELECT parent FROM line CROSS JOIN tasks USING (seq)
        )
        SELECT seq FROM line
    );
END;
