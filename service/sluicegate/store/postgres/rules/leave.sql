-- Removes a node, and records a crash for each task that it still has. One that was claimed ahead
-- may never have started, so it has no outcome. A node with more than `most` tasks loses only that
-- many, and stays for a later commit. It is never left with just one, which would be blamed as if
-- it had been running alone.
CREATE FUNCTION rules.remove_node(gone text, now bigint, most integer DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    tasks integer := (SELECT count(*) FROM rules.claimed WHERE node = gone);
    last_crash integer := CASE tasks WHEN 1 THEN {CRASHES_TO_FAIL_ALONE} ELSE {CRASHES_TO_FAIL} END;
    first_left bigint := (
        SELECT seq FROM rules.claimed WHERE node = gone AND tasks > most + 1
        ORDER BY seq + 0 LIMIT 1 OFFSET most
    );
BEGIN
    PERFORM rules.end_runs(jsonb_agg(jsonb_build_object(
        'seq', seq, 'claim', claim, 'cleanup', 'unknown',
        'outcome', CASE WHEN NOT is_ahead THEN 'crashed' END,
        'error', CASE WHEN NOT is_ahead THEN '{CRASH_ERROR}' END,
        'state', CASE
            WHEN is_ahead OR (rerun AND crashes + 1 < last_crash) THEN 'Queued' ELSE 'Failed'
        END
    )), now)
    FROM rules.claimed AS live, LATERAL (
        SELECT rerun FROM sluicegate.node_kinds WHERE kind = live.kind AND node = gone LIMIT 1
    ) AS own
    WHERE live.node = gone AND (seq >= first_left) IS NOT TRUE;
    IF first_left IS NOT NULL THEN
        RETURN;
    END IF;

    PERFORM rules.undeclare(gone);
    DELETE FROM sluicegate.nodes WHERE id = gone;
    DELETE FROM sluicegate.node_kinds WHERE node = gone;
    UPDATE rules.announcements_by_node SET node = NULL WHERE node = gone;
END $$;

CREATE FUNCTION rules.leave(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.remove_node(me, now);
    PERFORM rules.agree_on_group_limit(), rules.agree_on_kinds();
    RETURN 'null';
END $$;
