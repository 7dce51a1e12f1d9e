-- Splits a batch into parts that can each be inserted as one set. The outcome of `debounce` or
-- `unique` depends on the tasks before it, so a task with either is a part of its own.
CREATE FUNCTION rules.in_parts(submitted jsonb) RETURNS jsonb[] LANGUAGE sql IMMUTABLE AS $$
    SELECT array(
        SELECT jsonb_agg(task ORDER BY place) FROM (
            SELECT *, count(*) FILTER (WHERE is_alone) OVER (ORDER BY place) AS part
            FROM jsonb_array_elements(submitted) WITH ORDINALITY AS each (task, place),
                jsonb_exists_any(task, '{debounce,unique}') AS is_alone
        ) AS numbered GROUP BY part, is_alone ORDER BY min(place)
    )
$$;

-- Stores one submitted task, after looking at the unfinished ones of its kind and key. `stored` is
-- as `insert_tasks` gives it, and `backlog` is the task's entry for `Admitted.backlogs`.
CREATE FUNCTION rules.insert_alone(
    task jsonb, bounds jsonb, now bigint, OUT stored jsonb, OUT backlog jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    sent text := task ->> 'id';
    kind_and_key text := (task #>> '{draft,kind}') || ' ' || (task ->> 'key');
    oldest_seq bigint := (SELECT first_seq FROM rules.key_mark(task ->> 'key'));
    debounce bigint := task -> 'debounce';
    superseded bigint[];
    since bigint;
    in_group boolean;
    last_seen bigint;
BEGIN
    IF task ? 'unique' AND NOT EXISTS (SELECT FROM sluicegate.tasks WHERE id = sent)
        AND NOT EXISTS (SELECT FROM rules.aliased WHERE alias = sent)
    THEN
        INSERT INTO sluicegate.aliases (id, seq, sent_at)
        SELECT sent, seq, now FROM sluicegate.live
        WHERE key IS NOT NULL AND kind || ' ' || key = kind_and_key
            AND -seq <= -oldest_seq AND state NOT IN {CANCELLED}
        ORDER BY -seq DESC LIMIT 1
        ON CONFLICT (id) DO UPDATE SET seq = excluded.seq, sent_at = now;
    ELSIF debounce IS NOT NULL THEN
        -- The oldest task is not superseded once it has been put off for the longest time allowed.
        -- A new task joins the back of the queue, so behind a backlog each would be replaced before
        -- it started. The clock may have stepped back since the first was sent.
        SELECT array_agg(seq), least(min(first_sent), now), bool_or(group_name = task ->> 'group'),
            max(seq) FILTER (WHERE place = {SUPERSEDED_BY_A_SUBMIT})
        INTO superseded, since, in_group, last_seen FROM (
            SELECT *, row_number() OVER () AS place
            FROM rules.unstarted(kind_and_key, oldest_seq - 1, {LAST_SEQ}, {SUPERSEDED_BY_A_SUBMIT})
        ) AS oldest WHERE (
            place = 1 AND run_at <= now AND first_sent + {LONGEST_DEBOUNCE} * debounce <= now
        ) IS NOT TRUE;
        task := task || jsonb_build_object(
            'first_sent', since,
            'run_at', least(now + debounce, since + {LONGEST_DEBOUNCE} * debounce)
        );
    END IF;

    stored := rules.insert_tasks(
        jsonb_build_array(task), bounds, 0, now, superseded IS NOT NULL, in_group IS TRUE
    );
    backlog := '{}';
    IF stored <> '{}' THEN  -- A task that was refused supersedes nothing.
        PERFORM rules.end_superseded(superseded, sent, now);
        backlog := jsonb_strip_nulls(jsonb_build_object(sent, last_seen));
    END IF;
END $$;
