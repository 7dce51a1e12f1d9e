CREATE FUNCTION rules.cancel(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[] := array(
        SELECT seq FROM sluicegate.tasks
        WHERE id = ANY (array(SELECT jsonb_array_elements_text(body -> 'ids')))
    );
    movements rules.movement[];
BEGIN
    PERFORM rules.count_staged(array(
        SELECT seq FROM sluicegate.live WHERE seq = ANY (seqs) AND blockers & {STAGED} <> 0
    ));

    PERFORM rules.set_back(jsonb_agg(jsonb_build_object('seq', seq, 'state', 'Cancelled')), now)
    FROM sluicegate.live WHERE seq = ANY (seqs) AND state = 'Queued';

    WITH asked AS (
        UPDATE sluicegate.live SET state = 'Cancelling' WHERE seq = ANY (seqs) AND state = 'Running'
        RETURNING kind
    )
    SELECT array_agg(rules.moved(kind, 'Running', 'Cancelling')) INTO movements FROM asked;

    PERFORM rules.move(movements);
    RETURN 'null';
END $$;
