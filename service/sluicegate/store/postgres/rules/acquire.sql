-- Puts a step in its line, one turn after the head and after the last step of its own group. A step
-- whose offer came to nothing goes back to the front.
CREATE FUNCTION rules.join_line(given jsonb, lacked text, now bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    its_name text := given ->> 'name';
    its_line text := given ->> 'line';
    uses jsonb := given -> 'uses';
    latest bigint := rules.note_change(task, 0);
    its_rank bigint;
    its_group text;
    front bigint;
    back bigint;
    its_turn bigint;
BEGIN
    SELECT (rank + 1) >> 1, coalesce(group_name, '') INTO its_rank, its_group FROM sluicegate.live
    WHERE seq = task;
    front := coalesce((
        SELECT head.quota_turn FROM sluicegate.quota_lines, LATERAL (
            SELECT quota_turn FROM sluicegate.records
            WHERE quota_line = its_line AND quota_rank = its_rank AND {IS_IN_LINE}
                AND (quota_turn, seq) >= (
                    CASE its_rank WHEN first_rank THEN first_turn ELSE -1 END, first_seq
                )
            ORDER BY quota_turn LIMIT 1
        ) AS head WHERE line = its_line
    ), (SELECT max(turn) FROM sluicegate.quotas WHERE uses ? name));
    back := 1 + greatest(front, (
        SELECT quota_turn FROM sluicegate.records
        WHERE (quota_line, quota_rank, quota_group) = (its_line, its_rank, its_group)
            AND {IS_IN_LINE} AND quota_turn + 0 >= front
        ORDER BY quota_turn + 0 DESC LIMIT 1
    ));

    DELETE FROM sluicegate.records WHERE (seq, name, number) = (task, its_name, 0) AND is_void;
    INSERT INTO sluicegate.records (seq, name, number, type, place, change, started_at, tries,
        version)
    VALUES (task, its_name, 0, 'backoff', latest, latest, now, 0, given ->> 'version')
    ON CONFLICT DO NOTHING;

    -- A record that has replaced a wait keeps the wait's `was_woken`, but not its digest.
    UPDATE sluicegate.records SET change = latest, deadline = NULL, ended_at = NULL,
        is_given_up = false, digest = lacked, was_woken = was_woken AND digest IS NOT NULL,
        quota_line = its_line, quota_uses = uses, quota_rank = its_rank, quota_group = its_group,
        quota_turn = CASE WHEN digest IS NOT NULL AND NOT was_woken THEN front ELSE back END
    WHERE (seq, name, number) = (task, its_name, 0) AND type || '' = 'backoff'
    RETURNING quota_turn INTO its_turn;

    INSERT INTO sluicegate.quota_lines AS own (line, first_rank, first_turn, first_seq)
    VALUES (its_line, its_rank, coalesce(its_turn, back), task)
    ON CONFLICT (epoch, line) DO UPDATE
        SET first_rank = its_rank, first_turn = excluded.first_turn, first_seq = task
    WHERE (its_rank, excluded.first_turn, task) < (own.first_rank, own.first_turn, own.first_seq);
END $$;

CREATE FUNCTION rules.acquire_one(given jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    its_claim integer := given -> 'claim';
    its_name text := given ->> 'name';
    its_uses jsonb := given -> 'uses';
    is_claimed boolean := (
        SELECT claim = its_claim AND {IS_CLAIMED} FROM sluicegate.live WHERE seq = task
    );
    holder integer;
    had_offer boolean;
    worst record;
BEGIN
    SELECT claim INTO holder FROM sluicegate.quota_slots WHERE (seq, name) = (task, its_name);
    had_offer := FOUND AND holder IS NULL;
    IF is_claimed IS NOT TRUE THEN
        RETURN '"refused"';
    ELSIF holder = its_claim THEN
        RETURN '"started"';
    ELSIF (
        SELECT {IS_IN_LINE} FROM sluicegate.records WHERE (seq, name, number) = (task, its_name, 0)
    ) THEN
        RETURN '"waiting"';
    END IF;
    PERFORM rules.drop_slots(task, its_name);

    -- A step with no offer comes after every head.
    SELECT quota, max_units, (own_units > max_units) IS TRUE AS is_too_large,
        NOT is_closed AND slots > 0 AND own_units <= room AND (
            had_offer OR NOT EXISTS (SELECT FROM sluicegate.quota_lines) OR (
                SELECT count(*) < own.slots AND own_units + coalesce(sum(units), 0) <= own.room
                FROM rules.quota_needs WHERE quota = own.quota AND is_kept
            )
        ) AS fits
    INTO worst FROM (
        SELECT *, (its_uses -> quota)::bigint AS own_units FROM rules.quota_rooms
        WHERE its_uses ? quota
    ) AS own ORDER BY 3 DESC, 4, 1 LIMIT 1;

    IF worst.is_too_large THEN
        RETURN json_build_array(worst.quota, worst.max_units);
    ELSIF worst.fits AND (
        had_offer OR NOT EXISTS (SELECT FROM rules.quota_heads WHERE line = given ->> 'line')
    ) THEN
        INSERT INTO sluicegate.quota_slots (seq, name, claim, since, uses)
        VALUES (task, its_name, its_claim, now, its_uses);
        PERFORM rules.add_to_quotas(its_uses, 1, 0);
        PERFORM rules.spend(key, now, value::bigint) FROM jsonb_each(its_uses);
        RETURN '"started"';
    END IF;
    -- A function takes its arguments' collation, and under "C" it could not look up a record's name.
    PERFORM rules.join_line(given, worst.quota COLLATE "default", now);
    RETURN '"waiting"';
END $$;

CREATE FUNCTION rules.acquire(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.age_quotas(now);
    RETURN to_json(array(
        SELECT rules.acquire_one(value, now) FROM jsonb_array_elements(body -> 'steps')
    ));
END $$;
