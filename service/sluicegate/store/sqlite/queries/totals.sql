SELECT metric, kind, label, bucket, events, micros FROM totals
