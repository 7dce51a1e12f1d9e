UPDATE store SET oldest_code = 3;

-- Every commit compiles this trigger, so one fails in a process of an earlier release that still
-- has the store open. Only this release's connections have the function.
CREATE TRIGGER format_guard BEFORE DELETE ON nodes WHEN 0 BEGIN
    SELECT upgrade_sluicegate_to_use_format_3();
END;
