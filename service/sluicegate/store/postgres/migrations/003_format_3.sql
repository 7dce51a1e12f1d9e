UPDATE sluicegate.store SET oldest_code = 3;

-- What all nodes have ever counted, for /metrics.
CREATE TABLE sluicegate.totals (
    metric text COLLATE "C" NOT NULL,
    kind   text COLLATE "C" NOT NULL,
    label  text COLLATE "C" NOT NULL,
    bucket text COLLATE "C" NOT NULL,
    events bigint NOT NULL,
    micros bigint NOT NULL,
    PRIMARY KEY (metric, kind, label, bucket)
) WITH (fillfactor = 50);

-- Each node's last addition to the totals. A row outlives its node's lease, as a resend may.
CREATE TABLE sluicegate.tallies (
    node    text COLLATE "C" PRIMARY KEY,
    number  bigint NOT NULL,
    sent_at bigint NOT NULL
);
CREATE INDEX tallies_by_time ON sluicegate.tallies (sent_at);

-- Step: indexing the types of errors
-- An error's type is its first value. Only that is parsed, as a cast of the whole would fail on a
-- message with a NUL. Escaped backslashes and quotes are respelled, so that a quote ends the value.
CREATE FUNCTION sluicegate.error_type(error text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    type text := split_part(error, '"', 4);
BEGIN
    IF strpos(type, E'\\') = 0 THEN
        RETURN type;
    END IF;
    type := split_part(replace(replace(error, E'\\\\', E'\\u005c'), E'\\"', E'\\u0022'), '"', 4);
    -- Text cannot hold a NUL, so ASCII's substitute character stands in for one.
    RETURN ('"' || replace(type, E'\\u0000', E'\\u001a') || '"')::json #>> '{}';
END $$;

-- A type as indexes and `endings.error_type` hold it. A long one would not fit an index entry.
CREATE FUNCTION sluicegate.error_key(type text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    RETURN CASE WHEN length(type) <= 200 THEN type
        ELSE left(type, 200) || encode(sha256(convert_to(type, 'SQL_ASCII')), 'hex') END;
END $$;

DROP INDEX sluicegate.live_by_error, sluicegate.endings_by_error;
UPDATE sluicegate.endings SET error_type = sluicegate.error_key(sluicegate.error_type(error))
WHERE strpos(error_type, E'\\') > 0 OR length(error_type) = 200;
CREATE INDEX live_by_error
    ON sluicegate.live (sluicegate.error_key(sluicegate.error_type(error)), (-seq))
    WHERE error IS NOT NULL;
CREATE INDEX endings_by_error ON sluicegate.endings (error_type, (-seq)) WHERE error IS NOT NULL;
