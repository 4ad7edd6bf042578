-- Applies a batch of transactions in order, each wholly or not at all. Every key has the same hash tag.
-- ARGV[1] is the batch in MessagePack. Keys are named by their place in KEYS, and values by theirs in ARGV.
local RECEIPT, TURN = KEYS[1], KEYS[2]
local AGAIN, DONE, OVERSPENT = 0, 1, 2
local LIMB = 1e9 -- Lua has only doubles, so an amount is two numbers: high * LIMB + low.

local process, serial, deadline_ms, now, repeated, wants_turn, transactions = unpack(cmsgpack.unpack(ARGV[1]))
local time = redis.call('TIME')
local time_ms = time[1] * 1000 + math.floor(time[2] / 1000)

local function read_logs(keys)
  local texts = {}
  for i, key in ipairs(keys) do texts[i] = table.concat(redis.call('LRANGE', KEYS[key], 0, -1)) end
  return texts
end

-- A batch that comes twice gets its first verdicts. One that comes late, as to a frozen server, does nothing.
local receipt = redis.call('GET', RECEIPT)
if receipt then
  local last_serial, verdicts = cmsgpack.unpack(receipt)
  if last_serial == serial then
    local logs = {}
    for i, transaction in ipairs(transactions) do logs[i] = read_logs(transaction[5]) end
    return {time_ms, cmsgpack.pack(verdicts), logs, {}}
  end
  if last_serial > serial then return {time_ms} end
end
if time_ms > deadline_ms then return {time_ms} end

-- A process that keeps losing a race claims the next turn to change entries, so that a busier one cannot starve it.
local turn = redis.call('GET', TURN)
local must_wait = turn and turn ~= process
local stale, wrote, lost = {}, false, false

local function is_current(reads)
  local current = true
  for _, read in ipairs(reads) do
    if redis.call('GETRANGE', KEYS[read[1]], 0, 15) ~= read[2] then current, stale[read[1]] = false, true end
  end
  return current
end

-- A bucket is {number, high, low, expires}.
local function live_buckets(key)
  local stored, buckets = redis.call('GET', KEYS[key]), {}
  for _, bucket in ipairs(stored and cmsgpack.unpack(stored) or {}) do
    if bucket[4] > now then buckets[#buckets + 1] = bucket end
  end
  return buckets
end

local function would_pass(buckets, added, most)
  local high, low = added[2] - most[1], added[3] - most[2]
  for _, bucket in ipairs(buckets) do high, low = high + bucket[2], low + bucket[3] end
  return high * LIMB + low > 0
end

local function spend(key, buckets, added)
  local number, high, low, expires = unpack(added)
  local kept, last_expiry = {}, expires
  for _, bucket in ipairs(buckets) do
    last_expiry = math.max(last_expiry, bucket[4])
    if bucket[1] == number then
      high, low, expires = high + bucket[2], low + bucket[3], math.max(expires, bucket[4])
    else
      kept[#kept + 1] = bucket
    end
  end
  if last_expiry <= now then return end
  high, low = high + math.floor(low / LIMB), low % LIMB
  kept[#kept + 1] = high < 0 and {number, 0, 0, expires} or {number, high, low, expires}
  redis.call('SET', KEYS[key], cmsgpack.pack(kept), 'PX', math.ceil(math.min(last_expiry - now, 1e11) * 1000))
end

local function apply(reads, spends, puts, appends, logs)
  if not is_current(reads) or (must_wait and #puts > 0) then
    lost = true
    return {AGAIN, {}}, {}
  end
  local counters, overspent, texts = {}, false, read_logs(logs)
  for i, each in ipairs(spends) do
    counters[i] = live_buckets(each[1])
    overspent = overspent or (each[3] and would_pass(counters[i], each[2], each[3]))
  end
  if overspent then return {OVERSPENT, counters}, texts end
  for i, each in ipairs(spends) do
    local added = each[2]
    if added[2] ~= 0 or added[3] ~= 0 or (added[4] > 0 and #counters[i] > 0) then
      spend(each[1], counters[i], added)
      wrote = true
    end
  end
  for _, put in ipairs(puts) do
    local key, value, ttl_ms = KEYS[put[1]], ARGV[put[2]], put[3]
    if not value then redis.call('DEL', key)
    elseif ttl_ms == 0 then redis.call('SET', key, value)
    else redis.call('SET', key, value, 'PX', ttl_ms) end
  end
  for _, append in ipairs(appends) do
    local key = KEYS[append[1]]
    if redis.call('RPUSH', key, ARGV[append[2]]) > append[3] then redis.call('LTRIM', key, -append[3], -1) end
    redis.call('PEXPIRE', key, append[4])
  end
  wrote = wrote or #puts > 0 or #appends > 0
  return {DONE, counters}, texts
end

local verdicts, logs, current = {}, {}, {}
for i, transaction in ipairs(transactions) do verdicts[i], logs[i] = apply(unpack(transaction)) end
for key in pairs(stale) do current[#current + 1] = {key, redis.call('GET', KEYS[key]) or ''} end

if lost and wants_turn and not must_wait then redis.call('SET', TURN, process, 'PX', 100)
elseif turn == process then redis.call('DEL', TURN) end
if wrote or repeated then redis.call('SET', RECEIPT, cmsgpack.pack(serial, verdicts), 'EX', 86400) end
return {time_ms, cmsgpack.pack(verdicts), logs, current}
