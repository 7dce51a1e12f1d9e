-- The oldest tasks of a kind and key that have never started, between two sequence numbers.
CREATE FUNCTION rules.unstarted(kind_and_key text, after bigint, before bigint, most integer)
RETURNS SETOF sluicegate.live LANGUAGE sql STABLE AS $$
    SELECT * FROM sluicegate.live
    WHERE key IS NOT NULL AND kind || ' ' || key = kind_and_key AND state = 'Queued' AND attempt = 0
        AND -seq < -after AND -seq > -before
    ORDER BY -seq DESC LIMIT most
$$;

CREATE FUNCTION rules.end_superseded(seqs bigint[], successor text, now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM rules.end_unstarted(seqs, 'Cancelled',
        '{"type":"Superseded","message":' || to_json('{SUPERSEDED_BY}' || successor) || '}', now);
END $$;

CREATE FUNCTION rules.supersede(me text, body jsonb, now bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    most integer := body -> 'limit';
    backlog jsonb;
    seqs bigint[];
    answers bigint[] := '{}';
BEGIN
    FOR backlog IN SELECT jsonb_array_elements(body -> 'backlogs') LOOP
        SELECT array_agg(earlier.seq) INTO seqs FROM sluicegate.tasks, rules.unstarted(
            tasks.kind || ' ' || tasks.key, (backlog -> 1)::bigint, tasks.seq, most
        ) AS earlier WHERE id = backlog ->> 0;

        PERFORM rules.end_superseded(seqs, backlog ->> 0, now);
        answers := answers || seqs[most];
    END LOOP;
    RETURN to_json(answers);
END $$;
