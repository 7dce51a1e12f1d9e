"""The rules and queries as PostgreSQL functions, and the names that they have in a database.

Our SQL says `sluicegate.NAME` for a table and `rules.NAME` for a function or view. Both move to the
store's own schema, and the latter gain a version, so that releases can run side by side.
"""

import hashlib
import re
from itertools import starmap

from sluicegate.store import formats
from sluicegate.store.address import DEFAULT_SCHEMA, in_schema
from sluicegate.store.commands import ORDER

# Plans are kept for as long as a connection lasts, and a queue's statistics are always out of date.
# These settings leave the planner only the index lookups that the statements were written for.
_PLANNER = """
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET enable_sort = off SET enable_memoize = off SET jit = off
    SET plan_cache_mode = force_generic_plan
"""
_CALL_EACH_RULE = "".join(
    f"WHEN '{rule}' THEN result := rules.{rule}(me, body, now);\n"
    for rule in (command.__struct_config__.tag for command in ORDER)
)


def _as_function(name: str, query: formats.SharedQuery) -> str:
    parameters = [each.split()[0] for each in query.parameters.split(",") if each]
    select = re.sub(r":(\w+)", lambda found: f"${parameters.index(found[1]) + 1}", query.select)
    return f"""CREATE FUNCTION rules.{name}({query.parameters}) RETURNS TABLE ({query.columns})
        LANGUAGE sql STABLE {_PLANNER} AS $${select}$$;"""


def _script() -> str:
    rules = formats.scripts("postgres", "rules", PLANNER=_PLANNER, CALL_EACH_RULE=_CALL_EACH_RULE)
    queries = formats.scripts("postgres", "queries", PLANNER=_PLANNER)
    shared = formats.shared_queries(
        JSON_OBJECT="json_build_object",
        JSON_OBJECT_AGG="json_object_agg",
        VALUE_BYTES="octet_length(value)",
        EACH_REQUEST="""SELECT ordinality AS place, value ->> 0 AS task_id, value ->> 1 AS signal_id
            FROM json_array_elements(CAST(:requests AS json)) WITH ORDINALITY""",
        IS_IN_RECORD="-child.seq BETWEEN -last_child AND -first_child",
    )
    return "".join([*rules.values(), *queries.values(), *starmap(_as_function, shared.items())])


SCRIPT = _script()
VERSION = hashlib.sha256(SCRIPT.encode()).hexdigest()[:8]


def versioned(sql: str, schema: str = DEFAULT_SCHEMA) -> str:
    """Gives each name its installed form, and fills in `$VERSION`."""
    sql = re.sub(r"\brules\.(\w+)", rf"sluicegate.\1_{VERSION}", sql).replace("$VERSION", VERSION)
    return in_schema(sql, schema)
