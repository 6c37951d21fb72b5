-- Shared by the scripts about workers, after the prelude.

---@param worker string
---@return boolean
local function is_blocked(worker)
  local block = call('HGET', 'gantry:worker_blocks', worker)
  return block ~= false and (cjson.decode(block).ends or math.huge) > now
end

--- Ends a worker's session. It keeps its jobs, and learns its new standing as it connects again.
---@param worker string
local function dismiss(worker)
  local session = call('HGET', 'gantry:sessions', worker)
  call('HDEL', 'gantry:sessions', worker)
  if session then signal('dismiss ' .. session .. ' ' .. worker) end
end

---@param worker string
---@return string[] pairs of job and token
local function leases_of(worker)
  local leases = {}
  for _, job in ipairs(call('SMEMBERS', 'gantry:worker_jobs:' .. worker)) do
    local token = call('HGET', 'gantry:job:' .. job, 'token')
    if token then
      table.insert(leases, job)
      table.insert(leases, token)
    else
      call('SREM', 'gantry:worker_jobs:' .. worker, job)
    end
  end
  return leases
end

---@param worker string
local function forget_worker(worker)
  dismiss(worker)
  call('DEL', 'gantry:token:' .. (call('HGET', 'gantry:identities', worker) or ''), 'gantry:worker_jobs:' .. worker)
  for _, key in ipairs({ 'identities', 'workers', 'worker_blocks', 'strikes' }) do call('HDEL', 'gantry:' .. key, worker) end
  call('ZREM', 'gantry:seen', worker)
end

