local request, now = cjson.decode(ARGV[1]), tonumber(now_text)

