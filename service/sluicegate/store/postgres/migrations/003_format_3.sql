UPDATE sluicegate.store SET oldest_code = 3;
