-- Gives a worker an identity. ARGV: the join token's digest, worker, its token's digest, that token's record.
local join_token, worker, token = 'gantry:token:' .. ARGV[1], ARGV[2], 'gantry:token:' .. ARGV[3]
if call('HGET', 'gantry:identities', worker) == ARGV[3] then return 'done' end
-- A worker that has been using an administrator's token may take an identity once it has stopped for a minute.
local is_live = (tonumber(call('ZSCORE', 'gantry:seen', worker)) or 0) > now - 60000
if is_live or call('HEXISTS', 'gantry:identities', worker) + call('EXISTS', token) > 0 then return 'taken' end
local record, used = unpack(call('HMGET', join_token, 'json', 'used'))
if not record or (tonumber(used) or 0) >= cjson.decode(record).holder.join_token.max_uses then return 'used up' end
-- Otherwise a revoked worker could come back with the join token that it still has.
if call('HSETNX', join_token, 'for ' .. worker, 1) == 0 then return 'used up' end
call('HINCRBY', join_token, 'used', 1)
call('HSET', token, 'json', ARGV[4])
call('HSET', 'gantry:identities', worker, ARGV[3])
call('ZADD', 'gantry:seen', now, worker)
return 'done'
