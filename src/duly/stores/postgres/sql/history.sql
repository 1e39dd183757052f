-- Adding to the history, and trimming it.

-- For each row, `batch` has its key, where its lines are in the payloads, and the position of each
-- line's group. Most writes have one row, which a plain INSERT adds sooner than a set would.
CREATE OR REPLACE FUNCTION $append(batch jsonb, payloads bytea, refused integer[], now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  sent jsonb;
  lines text;
  entries integer;
  size integer;
  all_entries integer := 0;
  all_size bigint := 0;
BEGIN
  FOR n IN 0 .. jsonb_array_length(batch) - 1 LOOP
    sent := batch->n;
    lines := convert_from(
      substring(payloads FROM (sent->'start')::integer FOR (sent->'size')::integer), 'UTF8');
    entries := jsonb_array_length(sent->'places');
    IF refused <> '{}' THEN
      SELECT string_agg(line, chr(10)), count(*) INTO lines, entries
      FROM unnest(string_to_array(lines, chr(10))) WITH ORDINALITY AS entry (line, number)
      WHERE (sent->'places'->(number::integer - 1))::integer <> ALL (refused);
      CONTINUE WHEN entries = 0;
    END IF;
    -- Its share of a page that is full of such rows, and its two index entries.
    size := octet_length(lines) + 80;
    size := CASE WHEN size > 4084 THEN size ELSE 8192 / (8168 / size) END + 70;
    INSERT INTO $history (written, entries, size, key, lines)
    VALUES (now, entries, size, sent->>'key', lines);
    all_entries := all_entries + entries;
    all_size := all_size + size;
  END LOOP;
  IF all_entries > 0 THEN
    INSERT INTO $history_counts VALUES (all_entries, all_size, now);
  END IF;
END $$;

-- Says whether there is more to do. While one caller is at it, the others have nothing to do.
CREATE OR REPLACE FUNCTION $trim_history(before bigint, most_bytes bigint, most_rows integer)
RETURNS text LANGUAGE plpgsql
$SETTINGS
AS $$
DECLARE
  most_counts constant integer := 200000;
  total record;
  gone record;
  excess bigint;
BEGIN
  PERFORM set_config('synchronous_commit', 'off', true);
  IF NOT pg_try_advisory_xact_lock(hashtextextended('$history', 0)) THEN
    RETURN 'false';
  END IF;
  WITH folded AS (
    DELETE FROM $history_counts WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM $history_counts LIMIT most_counts))
    RETURNING *)
  SELECT count(*) AS rows, sum(entries) AS entries, sum(size) AS size, min(oldest) AS oldest,
    max(dropped) AS dropped
  INTO total FROM folded;
  IF total.rows = 0 THEN
    RETURN 'false';
  ELSIF total.rows = most_counts THEN
    INSERT INTO $history_counts VALUES (total.entries, total.size, total.oldest, total.dropped);
    RETURN 'true';
  END IF;

  -- Starting at `oldest` skips the rows that were deleted, which an old snapshot keeps in the index.
  excess := total.size - most_bytes;
  WITH deleted AS (
    DELETE FROM $history WHERE ctid = ANY (ARRAY(
      SELECT place FROM (
        SELECT place, written, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS ahead FROM (
          SELECT ctid AS place, written, size FROM $history
          WHERE written >= total.oldest
            AND written < CASE WHEN excess > 0 THEN 9223372036854775807 ELSE before END
          ORDER BY written, number LIMIT most_rows) AS found
      ) AS summed WHERE written < before OR ahead < excess))
    RETURNING written, entries, size)
  SELECT count(*) AS rows, coalesce(sum(entries), 0) AS entries, coalesce(sum(size), 0) AS size,
    max(written) AS newest
  INTO gone FROM deleted;
  INSERT INTO $history_counts VALUES (
    total.entries - gone.entries, total.size - gone.size, coalesce(gone.newest, total.oldest),
    greatest(total.dropped, gone.newest));
  RETURN to_json(gone.rows = most_rows);
END $$;
