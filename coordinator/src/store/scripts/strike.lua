-- Counts a failed job against its worker, and returns the worker if that quarantines it.
-- ARGV: job, lease token, item, the most strikes, the block to set.
local job = 'gantry:job:' .. ARGV[1]
local token, worker, granted = unpack(call('HMGET', job, 'token', 'worker', 'granted'))
if token ~= ARGV[2] or call('HSETNX', job, 'failed', 1) == 0 then return false end
local last = cjson.decode(call('HGET', 'gantry:strikes', worker) or '{"count":0,"at":0}')
-- Jobs that one crash took are one strike, and so is an item that fails again and again.
if (tonumber(granted) or now) < last.at or last.item == ARGV[3] then return false end
call('HSET', 'gantry:strikes', worker, cjson.encode({ count = last.count + 1, at = now, item = ARGV[3] }))
if last.count + 1 < tonumber(ARGV[4]) or is_blocked(worker) then return false end
call('HSET', 'gantry:worker_blocks', worker, ARGV[5])
dismiss(worker)
return worker
