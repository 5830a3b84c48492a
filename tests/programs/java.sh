cat >Main.java <<'END'
import java.nio.channels.FileChannel;
import java.nio.file.*;
import java.util.concurrent.*;
import java.util.stream.*;

public class Main {
    static int depth(int n) { return depth(n + 1) + 1; }

    public static void main(String[] args) throws Exception {
        System.out.println(LongStream.range(0, 20_000_000).parallel().map(n -> n % 7).sum());
        ExecutorService pool = Executors.newFixedThreadPool(4);
        System.out.println(pool.submit(() -> new byte[50 << 20].length).get());
        pool.shutdown();
        System.gc();

        // The JVM finds both of these by way of SIGSEGV.
        try { depth(0); } catch (StackOverflowError error) { System.out.println("overflow"); }
        try { ((Object) null).hashCode(); } catch (NullPointerException e) { System.out.println("null"); }

        Path file = Files.writeString(Path.of("data"), "mapped");
        System.out.println((char) FileChannel.open(file).map(FileChannel.MapMode.READ_ONLY, 0, 6).get(2));
        Process child = new ProcessBuilder("wc", "-c", "data").start();
        System.out.println(new String(child.getInputStream().readAllBytes()) + child.waitFor());
    }
}
END
javac Main.java
java Main
