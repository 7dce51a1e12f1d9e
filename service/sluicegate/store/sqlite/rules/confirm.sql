CREATE TEMP TRIGGER confirm INSTEAD OF INSERT ON confirm_command BEGIN
    UPDATE live SET is_ahead = 0 WHERE seq IN (
        SELECT seq FROM json_each(new.body, '$.claims') CROSS JOIN live
        WHERE seq = json_extract(value, '$[0]') AND claim = json_extract(value, '$[1]')
    );
    INSERT INTO results VALUES ('null');
END;
