-- A *fact* is a record of what has already happened, such as a step's result, and changes no task's
-- state. So it can be written without the store's lock, by a transaction that has locked only its
-- task's rows in `live` and `journals`. A cancel or a takeover of that task waits for those rows,
-- and so comes wholly before or after the fact.
--
-- Two things make that safe. A writer of facts never waits while it holds a row, so it is in no
-- deadlock. And it never updates `live`, so a rule may find a row there again by its ctid.

-- Inserts facts as one set. The caller has locked the rows of each fact's claim. A record that
-- exists stays as it is.
CREATE FUNCTION rules.insert_facts(facts jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH given AS (
        SELECT *, row_number() OVER (PARTITION BY seq ORDER BY ordinality) AS place
        FROM ROWS FROM (jsonb_to_recordset(facts) AS (
            seq bigint, name text, number integer, type text, value text, has_failed boolean,
            seconds_ago float8, timeout bigint, digest text, version text, tries integer
        )) WITH ORDINALITY
    ), noted AS (
        UPDATE sluicegate.journals SET changes = changes + added, size = size + bytes
        FROM (
            SELECT seq, count(*) AS added,
                sum(coalesce(octet_length(value), 0) + {ROW_BYTES}) AS bytes
            FROM given GROUP BY seq
        ) AS task WHERE journals.seq = ANY (ARRAY[task.seq])
        RETURNING journals.seq, changes - added AS earlier
    )
    INSERT INTO sluicegate.records (seq, name, number, type, place, change, started_at, deadline,
        ended_at, has_failed, value, digest, version, tries)
    SELECT seq, name, number, type, earlier + place, earlier + place,
        now - trunc(1e6 * seconds_ago)::bigint, now + timeout, now, has_failed, value, digest,
        version, tries
    FROM given JOIN noted USING (seq)
    ON CONFLICT DO NOTHING;
END $$;

-- Writes all of a `Record` command as one set, or returns NULL and leaves it to `add_record`. That
-- function handles the rare cases: a first record, one that follows a crash, one that exists, and a
-- refusal.
CREATE FUNCTION rules.add_facts(facts jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM jsonb_to_recordset(facts) AS given (
            seq bigint, claim integer, name text, number integer, type text, action text
        ) WHERE type NOT IN {FACTS} OR action <> 'write' OR (
            SELECT true FROM sluicegate.live, sluicegate.journals
            WHERE live.seq = given.seq AND claim = given.claim AND {IS_CLAIMED} AND crashes = 0
                AND journals.seq = given.seq
            FOR NO KEY UPDATE SKIP LOCKED
        ) IS NULL OR (
            SELECT true FROM sluicegate.records
            WHERE (seq, name, number) = (given.seq, given.name, given.number)
        )
    ) THEN
        RETURN NULL;
    END IF;
    PERFORM rules.insert_facts(facts, now);
    RETURN to_json(array_fill(true, ARRAY[jsonb_array_length(facts)]));
END $$;

-- Like `rules.apply`, for a commit that is one `Record`. The results are NULL if it needs the lock.
CREATE FUNCTION rules.unlocked_apply(commands jsonb, OUT now bigint, OUT results json)
LANGUAGE plpgsql {PLANNER} SET lock_timeout = '3s' AS $$
BEGIN
    now := rules.clock();
    results := '[' || rules.add_facts(commands #> '{0,records}', now) || ']';
END $$;
