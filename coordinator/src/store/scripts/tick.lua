-- Claims the items that are due and finds the leases that have expired.
-- ARGV: claim token, claim term, most items to claim, lease term.
local claim, claim_term, limit, lease_term = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])

-- With no tick for this long, no coordinator has been running. The mark is written at most twice a second.
local OUTAGE_MS, MARK_EVERY_MS = 5000, 500

local claimed = call('ZRANGE', 'gantry:timers', 0, now, 'BYSCORE', 'LIMIT', 0, limit)
for _, id in ipairs(claimed) do
  call('HSET', 'gantry:item:' .. id, 'claim', claim, 'claimed_until', now + claim_term)
  call('HDEL', 'gantry:item:' .. id, 'woken')
  call('ZADD', 'gantry:timers', now + claim_term, id)
end

local expired = {}
if call('EXISTS', 'gantry:leases') == 1 then
  local quiet = now - (tonumber(call('GET', 'gantry:ticked')) or 0)
  -- No coordinator has run for a while, so no worker could renew: every lease gets one full term.
  if quiet > math.min(OUTAGE_MS, lease_term) then
    for _, job in ipairs(call('ZRANGE', 'gantry:leases', 0, -1)) do
      call('ZADD', 'gantry:leases', 'GT', now + lease_term, job)
    end
  end
  if quiet > MARK_EVERY_MS then call('SET', 'gantry:ticked', now) end
  for _, job in ipairs(call('ZRANGE', 'gantry:leases', 0, now, 'BYSCORE', 'LIMIT', 0, 100)) do
    local token = call('HGET', 'gantry:job:' .. job, 'token')
    if token then
      table.insert(expired, { job, token })
    else
      call('ZREM', 'gantry:leases', job)
      wake(job:match('^[^.]*'))
    end
  end
end

if call('ZREMRANGEBYSCORE', 'gantry:paused_queues', 0, now) > 0 then signal('work') end
return { now, tonumber(call('ZRANGE', 'gantry:timers', 0, 0, 'WITHSCORES')[2]) or false, claimed, expired }
