-- Claims the items that are due and finds the leases that have expired.
-- ARGV: claim token, claim term, most items to claim, lease term.
local claim, claim_term, most, lease_term = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])

local claimed = call('ZRANGE', 'gantry:due', 0, now, 'BYSCORE', 'LIMIT', 0, most)
for _, id in ipairs(claimed) do
  call('HSET', 'gantry:item:' .. id, 'claim', claim, 'claimed_until', now + claim_term)
  call('HDEL', 'gantry:item:' .. id, 'woken')
  call('ZADD', 'gantry:due', now + claim_term, id)
end

local expired = {}
if call('EXISTS', 'gantry:leases') == 1 then
  local quiet = now - (tonumber(call('GET', 'gantry:ticked')) or 0)
  -- No coordinator has run for a while, so no worker could renew: every lease gets one full term.
  if quiet > math.min(5000, lease_term) then
    for _, job in ipairs(call('ZRANGE', 'gantry:leases', 0, -1)) do
      call('ZADD', 'gantry:leases', 'GT', now + lease_term, job)
    end
  end
  if quiet > 500 then call('SET', 'gantry:ticked', now) end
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

-- The item that keeps a hold renews it every few seconds, so one that ends far ahead has nobody to lift it.
local lifted = call('ZREMRANGEBYSCORE', 'gantry:holds', 0, now) + call('ZREMRANGEBYSCORE', 'gantry:holds', now + 600000, '+inf')
if lifted > 0 then signal('work') end
return { now, tonumber(call('ZRANGE', 'gantry:due', 0, 0, 'WITHSCORES')[2]) or false, claimed, expired }
