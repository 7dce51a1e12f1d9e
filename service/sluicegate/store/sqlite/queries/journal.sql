-- The records that have changed. There is always a row, which has the latest change.
SELECT changes,
    name, records.number, type, change, place, started_at, deadline, ended_at, has_failed, is_void,
    total, spawned, unfinished, fails_fast, first_child,
    (SELECT id FROM tasks WHERE seq = first_failure), records.value,
    digest, {RECORD_VERSION}, is_given_up, tries,
    (SELECT CASE WHEN reply IS NULL THEN 'open' ELSE 'answered' END FROM signals
        WHERE number = signal AND request IS NOT NULL),
    (SELECT sent_at FROM signals WHERE number = signal)
FROM (SELECT :task AS seq) LEFT JOIN journals USING (seq)
    LEFT JOIN records INDEXED BY records_by_change ON records.seq = :task AND change > :after
