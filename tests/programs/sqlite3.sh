sqlite3 data.db <<'END'
create table numbers (n integer primary key, square);
with recursive up(n) as (select 1 union all select n + 1 from up limit 20000)
insert into numbers select n, n * n from up;
begin;
delete from numbers;
rollback;
pragma journal_mode = wal;
END
for writer in 1 2 3; do
    yes "update numbers set square = square + $writer where n = 1;" | head -20 |
        sqlite3 -cmd '.timeout 100000' data.db &
done
wait
sqlite3 data.db <<'END'
pragma mmap_size = 1000000;
select count(*), sum(square), (select square from numbers where n = 1) from numbers;
begin immediate;
.shell sqlite3 data.db 'delete from numbers' 2>&1 || true
commit;
vacuum;
pragma integrity_check;
END
