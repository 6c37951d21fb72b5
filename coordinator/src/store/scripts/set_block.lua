-- ARGV: worker, and its block unless that is lifted.
local worker = ARGV[1]
if call('HEXISTS', 'gantry:workers', worker) == 0 then return 0 end
if ARGV[2] then call('HSET', 'gantry:worker_blocks', worker, ARGV[2]) else call('HDEL', 'gantry:worker_blocks', worker) end
call('HDEL', 'gantry:strikes', worker)
dismiss(worker)
return 1
