CREATE FUNCTION rules.key_is_taken(wanted text) RETURNS boolean LANGUAGE sql STABLE {PLANNER}
AS $$ SELECT EXISTS (SELECT FROM sluicegate.live WHERE key = wanted) $$;
