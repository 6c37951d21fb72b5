-- Shared by the scripts about workers, after the prelude.

---@param worker string
---@return boolean
local function is_barred(worker)
  local bar = call('HGET', 'gantry:bars', worker)
  return bar ~= false and (cjson.decode(bar).ends or math.huge) > now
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
local function held_by(worker)
  local held = {}
  for _, job in ipairs(call('SMEMBERS', 'gantry:held:' .. worker)) do
    local token = call('HGET', 'gantry:job:' .. job, 'token')
    if token then
      table.insert(held, job)
      table.insert(held, token)
    else
      call('SREM', 'gantry:held:' .. worker, job)
    end
  end
  return held
end

---@param worker string
local function forget_worker(worker)
  dismiss(worker)
  call('DEL', 'gantry:token:' .. (call('HGET', 'gantry:identities', worker) or ''), 'gantry:held:' .. worker)
  for _, key in ipairs({ 'identities', 'workers', 'bars', 'strikes' }) do call('HDEL', 'gantry:' .. key, worker) end
  call('ZREM', 'gantry:seen', worker)
end

