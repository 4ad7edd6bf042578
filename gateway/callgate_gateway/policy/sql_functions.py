"""The SQL functions that change nothing and read no table or file, in PostgreSQL, SQLite and MySQL."""

PURE = frozenset(
    """
    any_value array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp every group_concat
    grouping max median min mode percentile_cont percentile_disc regr_intercept regr_r2 regr_slope std stddev stddev_pop
    stddev_samp string_agg sum total var_pop var_samp variance

    cume_dist dense_rank first_value lag last_value lead nth_value ntile percent_rank rank row_number

    cast coalesce convert greatest if ifnull iif isnull least nullif num_nonnulls num_nulls nvl pg_typeof try_cast
    typeof

    abs acos asin atan atan2 cbrt ceil ceiling cos cosh cot degrees div exp floor gcd lcm ln log log10 log2 mod pi pow
    power radians rand random round sign sin sinh sqrt tan tanh trunc truncate width_bucket

    ascii bit_length btrim char char_length character_length chr concat concat_ws decode encode field find_in_set format
    glob hex initcap instr lcase left len length locate lower lpad ltrim md5 mid octet_length overlay position printf
    quote quote_ident quote_literal regexp_count regexp_instr regexp_like regexp_match regexp_matches regexp_replace
    regexp_split_to_array regexp_split_to_table regexp_substr repeat replace reverse right rpad rtrim sha1 sha2 sha256
    split_part starts_with string_to_array strpos substr substring substring_index to_hex translate trim ucase unhex
    unicode upper

    adddate age convert_tz curdate current_date current_time current_timestamp curtime date date_add date_bin
    date_format date_part date_sub date_trunc dateadd datediff datetime day dayname dayofmonth dayofweek dayofyear
    extract from_unixtime hour isfinite julianday justify_days justify_hours justify_interval last_day localtime
    localtimestamp make_date make_interval make_time make_timestamp make_timestamptz minute month monthname now quarter
    second str_to_date strftime subdate time timediff timestamp timestampadd timestampdiff timezone to_char to_date
    to_days to_number to_timestamp unix_timestamp unixepoch utc_date utc_timestamp week weekday year yearweek

    array_append array_cat array_length array_lower array_position array_positions array_prepend array_remove
    array_replace array_to_json array_to_string array_upper cardinality daterange generate_series generate_subscripts
    int4range int8range isempty numrange tsrange tstzrange unnest

    json json_agg json_array json_array_elements json_array_elements_text json_array_length json_arrayagg
    json_build_array json_build_object json_contains json_each json_each_text json_extract json_extract_path
    json_extract_path_text json_group_array json_group_object json_keys json_length json_object json_object_agg
    json_object_keys json_objectagg json_tree json_type json_typeof json_unquote json_valid json_value jsonb_agg
    jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array jsonb_build_object jsonb_each
    jsonb_each_text jsonb_extract_path jsonb_extract_path_text jsonb_object_agg jsonb_object_keys jsonb_path_exists
    jsonb_path_query jsonb_path_query_array jsonb_path_query_first jsonb_pretty jsonb_set jsonb_strip_nulls jsonb_typeof
    json_insert json_patch json_quote json_remove json_replace json_set json_to_record json_to_recordset jsonb_insert
    jsonb_to_record jsonb_to_recordset row_to_json to_json to_jsonb

    gen_random_uuid phraseto_tsquery plainto_tsquery setweight to_tsquery to_tsvector ts_headline ts_rank ts_rank_cd
    sqlite_version uuid version websearch_to_tsquery
    """.split()  # noqa: SIM905
)

# Keywords and types that a parenthesis may follow.
NOT_FUNCTIONS = frozenset(
    """
    against all and any array as bernoulli between btree by case check conflict cube default distinct else escape except
    exists filter first for from gin gist group hash having ilike in include index intersect interval is join key
    lateral like limit match materialized next not offset on or over overlaps partition regexp returning rollup row
    select set sets some system then to union unique using values when where with zone

    binary bit character dec decimal double enum float int integer bigint nchar numeric nvarchar smallint timestamptz
    timetz tinyint varbinary varchar varying
    """.split()  # noqa: SIM905
)
