CREATE TEMP VIEW hold_task (now, seq, claim, detail) AS SELECT NULL, NULL, NULL, NULL;
CREATE TEMP TABLE hold_verdicts (is_new);

CREATE TEMP TRIGGER hold_task INSTEAD OF INSERT ON hold_task BEGIN
    INSERT INTO hold_verdicts SELECT EXISTS (
        SELECT 1 FROM live WHERE seq = new.seq AND claim = new.claim AND blockers & {TIME}
            AND coalesce(held_claim, -1) < claim - 1
    );

    -- The wait is as long as the task has been held so far, so each one doubles the total.
    UPDATE live SET held_claim = claim, wait_detail = new.detail, timed_at = new.now,
    (held_at, run_at) = (
        SELECT since, new.now + max({SHORTEST_HOLD}, min(new.now - since, {LONGEST_HOLD}))
        FROM (SELECT iif(held_claim >= claim - 1, held_at, new.now) AS since)
    )
    WHERE seq = new.seq AND claim = new.claim AND blockers & {TIME};
END;

CREATE TEMP TRIGGER hold_all INSTEAD OF INSERT ON hold_command BEGIN
    INSERT INTO hold_task SELECT new.now, json_extract(value, '$.seq'),
        json_extract(value, '$.claim'), json_extract(value, '$.detail')
    FROM json_each(new.body, '$.holds');

    INSERT INTO results SELECT json_group_array(json(iif(is_new, 'true', 'false')))
    FROM hold_verdicts;
    DELETE FROM hold_verdicts;
END;

-- Makes some held tasks due now, as this node's code may fit them. A node does that once for each.
CREATE TEMP VIEW try_holds (node, now, after, up_to) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER try_holds INSTEAD OF INSERT ON try_holds WHEN new.up_to IS NOT NULL BEGIN
    UPDATE live SET run_at = new.now WHERE seq IN (
        SELECT seq FROM live INDEXED BY live_held CROSS JOIN node_kinds AS own USING (kind)
        WHERE held_claim = claim AND held_at > new.after AND held_at <= new.up_to
            AND blockers & {TIME} AND own.node = new.node
    );
    UPDATE nodes SET tried_holds_to = new.up_to WHERE id = new.node;
END;
