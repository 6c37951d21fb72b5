-- The migration's atomic steps. ARGV: the step's name, then its arguments.
local call, steps = redis.call, {}

---@return string
function steps.begin()
  if call('GET', 'gantry:format') == '1' then
    -- Every running coordinator listens for signals. Where an ACL hides that, the changelog's order has to do.
    local listeners = redis.pcall('PUBSUB', 'NUMSUB', 'gantry:signals')[2]
    if listeners and listeners > 0 then return 'in use' end
    call('MSET', 'gantry:format', 2, 'gantry:migrating', 1)
  end
  return call('EXISTS', 'gantry:migrating') == 1 and 'migrate' or 'current'
end

---@param old string
---@param new string
function steps.rename(old, new)
  if call('EXISTS', old) == 1 and call('RENAMENX', old, new) == 0 then call('DEL', old) end
end

---@param key string
function steps.token(key)
  local json = call('HGET', key, 'json')
  if json then call('HSET', key, 'json', (json:gsub('{"newcomers":{"most":', '{"join_token":{"max_uses":'))) end
end

--- Moves a record to each of the names that follow, with the time that it has left.
---@param key string
---@param json string
function steps.record(key, json, ...)
  local left = call('PTTL', key)
  for _, name in ipairs(left > 0 and { ... } or {}) do call('SET', 'gantry:record:' .. name, json, 'PX', left) end
  call('DEL', key)
end

--- Replaces an item that is still at the version `from` with the pairs of part and JSON that follow.
---@param id string
---@param from string
---@param to string
---@param first_record string
---@param keys string JSON: a list of the item's old key, its new key, and whether the old one goes
function steps.item(id, from, to, first_record, keys, ...)
  local item, aliases = 'gantry:item:' .. id, 'gantry:aliases:' .. id
  if call('HGET', item, 'version') ~= from then return end
  
  call('HSET', item, 'version', to, ...)
  call('RPUSH', 'gantry:history:' .. id, first_record)
  for _, key in ipairs(cjson.decode(keys)) do
    if call('HGET', 'gantry:tickets', key.old) == id then
      call('HSET', 'gantry:tickets', key.new, id)
      call('SADD', aliases, key.old, key.new)
      if key.moves then call('HDEL', 'gantry:tickets', key.old) end
    end
  end
end

return steps[ARGV[1]](unpack(ARGV, 2))
