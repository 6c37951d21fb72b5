-- Writes an item's new version, its event, its log entries and its effects, or nothing.
-- ARGV: the commit (see commit.rs), the event unless it is empty, pairs of part and JSON, then the entries.

-- A job's score is its rank, then its place. Counted from November 2023, a time fits below the rank until 2163.
local RANK_UNIT, PLACE_EPOCH = 2 ^ 42, 1700000000000
local IDEMPOTENCY_KEY_SECONDS = 86400
local c = cjson.decode(ARGV[1])
local id, guard = c.id, c.guard
local item = 'gantry:item:' .. id
local version, state, claim, claimed_until, woken, watched =
  unpack(call('HMGET', item, 'version', 'state', 'claim', 'claimed_until', 'woken', 'watched'))

if (version or '') ~= c.from then return { 'conflict' } end

if guard.kind == 'create' then
  local first = guard.key and call('GET', 'gantry:key:' .. guard.key)
  if first then return { 'exists', first } end
  local latest = guard.ticket and call('HGET', 'gantry:tickets', guard.ticket)
  if latest and latest ~= guard.after then return { 'exists', latest } end
  if call('ZCARD', 'gantry:items:ready') >= c.max_queued then return { 'full' } end
  if guard.key then call('SET', 'gantry:key:' .. guard.key, id, 'EX', IDEMPOTENCY_KEY_SECONDS) end
  if guard.ticket then call('HSET', 'gantry:tickets', guard.ticket, id) end
  if c.listed then call('ZADD', 'gantry:items', 0, id) end
elseif guard.kind == 'claim' then
  if claim ~= c.claim then return { 'fenced' } end
elseif guard.kind == 'lease' then
  if call('HGET', 'gantry:job:' .. guard.job, 'token') ~= guard.token then return { 'fenced' } end
elseif guard.kind == 'grant' then
  local job = 'gantry:job:' .. guard.job
  local queue, share = unpack(call('HMGET', job, 'queue', 'share'))
  if call('HGET', 'gantry:sessions', guard.worker) ~= guard.session then return { 'replaced' } end
  if not queue or call('ZREM', 'gantry:queue:' .. queue, guard.job) == 0 then return { 'fenced' } end
  call('HSET', job, 'token', guard.token, 'worker', guard.worker, 'granted', now)
  call('ZADD', 'gantry:leases', now + guard.term, guard.job)
  call('SADD', 'gantry:worker_jobs:' .. guard.worker, guard.job)
  if share then call('ZADD', 'gantry:shares', 'GT', share, '') end
end

for _, e in ipairs(c.effects) do
  if e.kind == 'enqueue' then
    local job, place = 'gantry:job:' .. e.job, now - PLACE_EPOCH
    if e.share then
      -- Each repository's new work counts up from the last granted place, so backlogs interleave.
      local last = call('ZMSCORE', 'gantry:shares', '', e.share)
      place = math.max(tonumber(last[1]) or 0, tonumber(last[2]) or 0) + 1
      call('ZADD', 'gantry:shares', place, e.share)
      call('HSET', job, 'share', place)
    end
    call('HSET', job, 'queue', e.queue)
    call('ZADD', 'gantry:queue:' .. e.queue, string.format('%.0f', e.rank * RANK_UNIT + place), e.job)
    if call('ZCARD', 'gantry:queue:' .. e.queue) == 1 then
      call('SADD', 'gantry:queue_names', e.queue)
      signal('work')
    end
  elseif e.kind == 'withdraw' then
    local queue, worker, token, failed =
      unpack(call('HMGET', 'gantry:job:' .. e.job, 'queue', 'worker', 'token', 'failed'))
    call('DEL', 'gantry:job:' .. e.job)
    call('ZREM', 'gantry:leases', e.job)
    if worker then
      call('SREM', 'gantry:worker_jobs:' .. worker, e.job)
      if e.kill then signal('kill ' .. e.job .. ' ' .. token .. ' ' .. worker) end
      if not (e.kill or failed) then call('HDEL', 'gantry:strikes', worker) end
    elseif queue then
      call('ZREM', 'gantry:queue:' .. queue, e.job)
    end
  elseif e.kind == 'pause_queue' then
    call('ZADD', 'gantry:paused_queues', 'GT', e.ends, e.need)
  elseif e.kind == 'resume_queue' then
    if call('ZREM', 'gantry:paused_queues', e.need) == 1 then signal('work') end
  elseif e.kind == 'release' then
    if call('SREM', 'gantry:slot:' .. e.slot, id) == 1 then wake_next_in_line(e.slot) end
    leave_line(id)
  elseif e.kind == 'alias' then
    call('HSET', 'gantry:tickets', e.name, id)
    call('SADD', 'gantry:aliases:' .. id, e.name)
  elseif e.kind == 'count' then
    for field, by in pairs(e.fields) do call('HINCRBY', e.key, field, by) end
    if e.keep then call('EXPIRE', e.key, e.keep) end
  end
end

local last_part = 2 + 2 * c.parts
for at = 3, version and last_part or 0, 2 do
  -- The history's first record leaves out these large parts, so their first versions are kept when they change.
  local part = ARGV[at]
  if part == 'kind' or part == 'basis' then call('HSETNX', item, 'first_' .. part, call('HGET', item, part)) end
end
call('HSET', item, 'version', c.to, 'state', c.state, unpack(ARGV, 3, last_part))
if ARGV[2] ~= '' then call('RPUSH', 'gantry:history:' .. id, ARGV[2]) end
if c.listed and state ~= c.state then
  if state then call('ZREM', 'gantry:items:' .. state, id) end
  call('ZADD', 'gantry:items:' .. c.state, 0, id)
end
if #ARGV > last_part then call('RPUSH', 'gantry:log:' .. id, unpack(ARGV, last_part + 1)) end
if watched then signal('log ' .. id) end

-- Whoever holds the claim schedules the item, from its newest version, when it lets go.
if claim and claim ~= c.claim then
  if tonumber(claimed_until) > now then return { 'done' } end
  woken = true
end
if c.claim_for and not woken then
  call('HSET', item, 'claim', c.claim, 'claimed_until', now + c.claim_for)
  call('ZADD', 'gantry:timers', now + c.claim_for, id)
  return { 'claimed' }
end
if claim then call('HDEL', item, 'claim', 'claimed_until', 'woken') end
local due = woken and now or c.due
if not due then
  call('ZREM', 'gantry:timers', id)
elseif call('ZADD', 'gantry:timers', 'CH', due, id) == 1 and due <= now + 1000 then
  signal('due')
end
return { 'done' }
