-- Applies a batch of transactions in order, each wholly or not at all. Every key has the same hash tag.
-- ARGV[1] is the batch in MessagePack. Keys are named by their place in KEYS, and values by theirs in ARGV.
local RECEIPT, TURN = KEYS[1], KEYS[2]
local CONFLICT, COMMITTED, OVERSPENT = 0, 1, 2
local LIMB = 1e9 -- Lua has only doubles, so an amount is two numbers: high * LIMB + low.

local process, serial, deadline_ms, now, repeated, waiting_since_ms, transactions = unpack(cmsgpack.unpack(ARGV[1]))
local time = redis.call('TIME')
local time_ms = time[1] * 1000 + math.floor(time[2] / 1000)

local function read_logs(keys)
  local texts = {}
  for i, key in ipairs(keys) do texts[i] = table.concat(redis.call('LRANGE', KEYS[key], 0, -1)) end
  return texts
end

-- A batch that comes twice gets its first statuses. One that comes late, as to a frozen server, does nothing.
local receipt = redis.call('GET', RECEIPT)
if receipt then
  local last_serial, statuses = cmsgpack.unpack(receipt)
  if last_serial == serial then
    local logs = {}
    for i, transaction in ipairs(transactions) do logs[i] = read_logs(transaction[5]) end
    return {time_ms, cmsgpack.pack(statuses), logs, {}, 0}
  end
  if last_serial > serial then return {time_ms} end
end
if time_ms > deadline_ms then return {time_ms} end

-- A process that keeps losing a race claims the next turn to change entries, so that a busier one cannot starve it.
-- The oldest claim wins. It lasts as long as its holder has waited, within bounds, so that a slow one can use it.
local MIN_TURN_MS, MAX_TURN_MS = 100, 2000
local holder, holder_since_ms = string.match(redis.call('GET', TURN) or '', '(%x+) ?(%d*)')
local must_wait = holder and holder ~= process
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
  if not is_current(reads) then return {CONFLICT, {}}, {} end
  local counters, overspent, texts = {}, false, read_logs(logs)
  for i, each in ipairs(spends) do
    counters[i] = live_buckets(each[1])
    overspent = overspent or (each[3] and would_pass(counters[i], each[2], each[3]))
  end
  if overspent then return {OVERSPENT, counters}, texts end
  if must_wait and #puts > 0 then return {CONFLICT, {}}, {} end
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
  return {COMMITTED, counters}, texts
end

local statuses, logs, current = {}, {}, {}
for i, transaction in ipairs(transactions) do
  statuses[i], logs[i] = apply(unpack(transaction))
  lost = lost or statuses[i][1] == CONFLICT
end
for key in pairs(stale) do current[#current + 1] = {key, redis.call('GET', KEYS[key]) or ''} end

if lost and waiting_since_ms and (not must_wait or waiting_since_ms < (tonumber(holder_since_ms) or 0)) then
  local turn_ms = math.max(MIN_TURN_MS, math.min(time_ms - waiting_since_ms, MAX_TURN_MS))
  redis.call('SET', TURN, string.format('%s %d', process, waiting_since_ms), 'PX', turn_ms)
  must_wait = false
elseif holder == process then
  redis.call('DEL', TURN)
end
if wrote or repeated then redis.call('SET', RECEIPT, cmsgpack.pack(serial, statuses), 'EX', 86400) end
return {time_ms, cmsgpack.pack(statuses), logs, current, lost and must_wait and 1 or 0}
