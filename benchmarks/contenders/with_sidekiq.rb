# With its log off and the C driver, as in its own benchmark. It loses a job if a worker dies.
require "set"
require "sidekiq"

JOBS = Integer(ENV["BENCH_JOBS"])
PAUSE = ENV["BENCH_WORK"] == "1 ms" ? 0.001 : nil
SEEN = Set.new
REDIS = {url: ENV["BENCH_URL"], driver: :hiredis}

Redis.silence_deprecations = true
Sidekiq.configure_client { |config| config.redis = REDIS }
Sidekiq.configure_server do |config|
  config.redis = REDIS
  config.logger.level = Logger::WARN
end

def note(word)
  File.write(ENV["BENCH_LEDGER"], "#{word} #{Time.now.to_f}\n", mode: "a")
end

class Noop
  include Sidekiq::Worker

  def perform(number)
    note("first") if number == 0
    sleep(PAUSE) if PAUSE
    SEEN << number
    note("all") if SEEN.size == JOBS
  end
end

def fill
  (0...JOBS).each_slice(1000) do |numbers|
    Sidekiq::Client.push_bulk("class" => Noop, "args" => numbers.map { |number| [number] })
  end
end

def stream
  JOBS.times { |number| Noop.perform_async(number) }
end

def enqueue_in_bulk
  Noop.perform_async(0)
  note("first")
  fill
  note("all")
end

def warm_up
  Noop.perform_async(0)
end

def send_steadily(rate)
  note("sending")
  started = Time.now
  (1...JOBS).each do |number|
    sleep([started + number.fdiv(rate) - Time.now, 0].max)
    Noop.perform_async(number)
  end
end
