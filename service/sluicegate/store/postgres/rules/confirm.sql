CREATE FUNCTION rules.confirm(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    noted text := rules.note_news();
BEGIN
    UPDATE sluicegate.live SET is_ahead = false FROM jsonb_array_elements(body -> 'claims')
    WHERE seq = ANY (ARRAY[(value -> 0)::bigint]) AND claim = (value -> 1)::integer;
    RETURN 'null';
END $$;
