-- Adding to the history, and trimming it.

-- Takes out the entries of refused groups. What is left of a row has its lines with it.
CREATE OR REPLACE FUNCTION $without_refused(batch jsonb, payloads bytea, refused integer[])
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT jsonb_agg(jsonb_build_object('key', key, 'places', kept.places, 'lines', kept.lines))
    FROM jsonb_to_recordset(batch) AS sent (key text, start integer, size integer, places integer[]),
      LATERAL (
        SELECT array_agg(place) AS places, string_agg(line, chr(10)) AS lines
        FROM unnest(sent.places, string_to_array(
          convert_from(substring(payloads FROM start FOR size), 'UTF8'), chr(10))) AS entry (place, line)
        WHERE place <> ALL (refused)) AS kept
    WHERE kept.lines IS NOT NULL);
END $$;

-- For each row, `batch` has where its lines are in the payloads, and the position of each one's group.
CREATE OR REPLACE FUNCTION $append(batch jsonb, payloads bytea, refused integer[], now bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF refused <> '{}' THEN
    batch := $without_refused(batch, payloads, refused);
  END IF;
  -- The row's header, its other columns and its two index entries take about 150 bytes.
  WITH added AS (
    INSERT INTO $history (written, entries, size, key, lines)
    SELECT now, jsonb_array_length(places), coalesce(size, octet_length(lines)) + 150, key,
      coalesce(lines, convert_from(substring(payloads FROM start FOR size), 'UTF8'))
    FROM jsonb_to_recordset(batch) AS sent (
      key text, start integer, size integer, places jsonb, lines text)
    RETURNING entries, size)
  INSERT INTO $history_counts SELECT sum(entries), sum(size), now FROM added HAVING count(*) > 0;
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
