perl - <<'END'
use strict;
use Fcntl ':flock';
use File::Find;
use File::Path 'make_path';
use POSIX ();
$| = 1;

pipe my $reader, my $writer or die;
my $child = fork // die;
if (!$child) { print $writer "$_\n" for 1 .. 50000; exit 3 }
close $writer;
my $sum = 0;
$sum += $_ while <$reader>;
waitpid $child, 0;
print "sum $sum, status ", $? >> 8, "\n";

make_path 'a/b';
open my $first, '>', 'a/b/lock' or die;
open my $second, '<', 'a/b/lock' or die;
flock $first, LOCK_EX or die;
print "second lock: ", (flock($second, LOCK_SH | LOCK_NB) ? 'taken' : $!), "\n";
find sub { print "$File::Find::name\n" }, 'a';

eval { local $SIG{ALRM} = sub { die "alarm\n" }; alarm 1; 1 while 1 };
print $@, `echo backticks`, POSIX::strftime("%F\n", gmtime 1e9);
END
