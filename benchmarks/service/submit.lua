-- wrk submits numbered tasks, and at the end prints as JSON the numbers that were answered 202.
-- Its argument is the first number. It needs a single thread.

local thread, number
accepted, others = {}, 0

function setup(only)
  thread = only
end

function init(arguments)
  number = tonumber(arguments[1]) - 1
end

function request()
  number = number + 1
  -- Ids are scattered over the index, as UUIDs are.
  local body = ('{"id":"%d-%d","text":"%d"}'):format(math.random(1e8, 1e9 - 1), number, number)
  return wrk.format("POST", "/tasks", {["Content-Type"] = "application/json"}, body)
end

function response(status, headers, body)
  if status == 202 then
    accepted[#accepted + 1] = tonumber(body:match('"id":"%d+%-(%d+)"'))
  else
    others = others + 1
  end
end

function done(summary)
  local errors = summary.errors
  print(('{"seconds":%f,"others":%d,"accepted":[%s]}'):format(
    summary.duration / 1e6,
    thread:get("others") + errors.connect + errors.read + errors.write,
    table.concat(thread:get("accepted"), ",")
  ))
end
