-- Ends a wait that its caller has left. A signal that the caller never saw goes back to the mailbox,
-- where its number puts it before those that were sent later.
CREATE FUNCTION rules.give_up(task bigint, its_name text, its_number integer, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    taken record;
BEGIN
    SELECT signal, value INTO taken FROM sluicegate.records
    WHERE (seq, name, number) = (task, its_name, its_number)
        AND type IN {WAITS} AND NOT is_given_up;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    UPDATE sluicegate.records SET is_given_up = true, signal = NULL,
        value = CASE WHEN has_failed THEN value END
    WHERE (seq, name, number) = (task, its_name, its_number);
    PERFORM rules.complete(task, its_name, its_number, now);

    IF taken.signal IS NOT NULL THEN
        UPDATE sluicegate.signals SET is_read = false, value = taken.value
        WHERE number = taken.signal;
        UPDATE sluicegate.journals SET unread = unread + 1 WHERE seq = task;
        PERFORM rules.deliver(task, its_name, now);
    END IF;
END $$;

-- A receive keeps a signal of the wrong type for good, so that no other receive gets it.
CREATE FUNCTION rules.set_aside(task bigint, its_name text, its_number integer, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.records SET has_failed = true, signal = NULL
    WHERE (seq, name, number) = (task, its_name, its_number) AND signal IS NOT NULL;
    IF FOUND THEN
        PERFORM rules.complete(task, its_name, its_number, now);
    END IF;
END $$;

CREATE FUNCTION rules.add_record(given jsonb, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    its_name text := given ->> 'name';
    its_number integer := given -> 'number';
    its_type text := given ->> 'type';
    action text := given ->> 'action';
    has_crashed boolean;
    latest bigint;
    is_new boolean;
BEGIN
    SELECT crashes > 0 INTO has_crashed FROM sluicegate.live
    WHERE seq = task AND claim = (given -> 'claim')::integer
        AND {IS_CLAIMED}
        AND (state = 'Running' OR its_type IN {FACTS} OR its_type = 'backoff' OR action <> 'write');
    IF NOT FOUND THEN
        RETURN false;
    ELSIF action = 'give_up' THEN
        PERFORM rules.give_up(task, its_name, its_number, now);
        RETURN true;
    ELSIF action = 'set_aside' THEN
        PERFORM rules.add_reply(task, its_name, its_number, given ->> 'value', true);
        PERFORM rules.set_aside(task, its_name, its_number, now);
        RETURN true;
    END IF;
    latest := rules.note_change(
        task, octet_length(coalesce(given ->> 'value', given #>> '{undo,input}', ''))
    );

    INSERT INTO sluicegate.records (seq, name, number, type, place, change, started_at, deadline,
        ended_at, has_failed, value, digest, version, tries)
    VALUES (
        task, its_name, its_number, its_type, latest, latest,
        now - trunc(1e6 * (given -> 'seconds_ago')::float8)::bigint,
        now + (given ->> 'timeout')::bigint,
        CASE WHEN its_type IN {FACTS} OR its_type = 'undo' OR (
            its_type = 'result' AND (SELECT children FROM sluicegate.journals WHERE seq = task) = 0
        ) THEN now END,
        (given -> 'has_failed')::boolean, given ->> 'value', given ->> 'digest',
        given ->> 'version', (given -> 'tries')::integer
    )
    ON CONFLICT (seq, name, number) DO UPDATE SET
        (type, place, change, started_at, deadline, ended_at, has_failed, is_void, awaited_by,
            value, digest, version, is_given_up, signal, tries) = (
            excluded.type, latest, latest, excluded.started_at, excluded.deadline,
            excluded.ended_at, excluded.has_failed, false, NULL, excluded.value, excluded.digest,
            excluded.version, false, NULL, excluded.tries
        )
    WHERE records.is_void
        OR (records.type = 'backoff' AND (its_type <> 'backoff' OR excluded.tries > records.tries));
    is_new := FOUND;
    IF is_new AND has_crashed THEN
        PERFORM rules.forget_crashes(task);
    END IF;

    IF its_type = 'undo' AND is_new THEN
        INSERT INTO sluicegate.undos (owner, added_by, added_as, kind, is_named, input) VALUES (
            task, task, its_name, given #>> '{undo,kind}',
            given #> '{undo,is_named}' IS NOT DISTINCT FROM 'true', given #>> '{undo,input}'
        );
    ELSIF its_type = 'receive' THEN  -- A signal that is already here beats the deadline.
        PERFORM rules.deliver(task, its_name, now);
    END IF;

    IF its_type IN {WAITS} THEN
        UPDATE sluicegate.records SET has_failed = type <> 'delay'
        WHERE (seq, name, number) = (task, its_name, its_number)
            AND ended_at IS NULL AND deadline <= now;
        IF FOUND THEN
            PERFORM rules.complete(task, its_name, its_number, now);
        END IF;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION rules.record(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(rules.add_facts(body -> 'records', now), to_json(array(
        SELECT rules.add_record(value, now) FROM jsonb_array_elements(body -> 'records')
    )));
END $$;
