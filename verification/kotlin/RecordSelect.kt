// Like Record.kt, and compiled with it, but drives `select` over three channels.
// Usage: RecordSelectKt FIRST_SEED COUNT
@file:OptIn(DelicateCoroutinesApi::class, ExperimentalCoroutinesApi::class)

import kotlinx.coroutines.*
import kotlinx.coroutines.channels.*
import kotlinx.coroutines.selects.*
import kotlin.random.Random

class Shape(val capacity: Int, val overflow: BufferOverflow = BufferOverflow.SUSPEND) {
    override fun toString(): String {
        val name = when (capacity) {
            Channel.UNLIMITED -> "\"unlimited\""
            Channel.CONFLATED -> "\"conflated\""
            else -> "$capacity"
        }
        return """{"capacity":$name,"overflow":"${overflow.name.lowercase()}"}"""
    }
}

class Clause(val kind: String, val channel: Int, val element: Int) {
    override fun toString() = if (kind == "send") """["send",$channel,$element]""" else """["$kind",$channel]"""
}

// Mostly small suspending channels: only a select that waits can race.
val shapes = List(8) { Shape(0) } + List(4) { Shape(1) } + listOf(
    Shape(2),
    Shape(Channel.UNLIMITED),
    Shape(Channel.CONFLATED),
    Shape(1, BufferOverflow.DROP_LATEST),
)

class SelectScenario(private val scope: CoroutineScope, private val seed: Int) {
    private val random = Random(seed)
    private val chosen = List(3) { shapes.random(random) }
    private val undelivered = mutableListOf<Int>()
    private val channels = chosen.map { shape -> Channel<Int>(shape.capacity, shape.overflow) { undelivered += it } }
    private val steps = mutableListOf<String>()
    private val pending = linkedMapOf<Int, Job>()
    private val finished = sortedMapOf<Int, String>()
    private var counter = 0

    suspend fun record(): String {
        val length = random.nextInt(8, 32)
        repeat(length) { index ->
            val on = random.nextInt(channels.size)
            when (random.nextInt(100)) {
                in 0..34 -> startSelect()
                in 35..46 -> startPlain(on)
                in 47..74 -> {
                    tryOnce(on)
                    // A select may just have been won: cancel it before it resumes.
                    if (random.nextInt(3) == 0) pending.keys.firstOrNull()?.let(::cancelOperation)
                }
                in 75..82 -> pending.keys.randomOrNull(random)?.let(::cancelOperation)
                in 83..88 -> settle()
                in 89..95 -> if (index > length / 2) close(on)
                else -> if (index > length / 2) cancel(on)
            }
        }
        settle()
        channels.indices.forEach(::cancel)
        settle()
        check(pending.isEmpty())
        return """{"seed":$seed,"channels":[${chosen.joinToString(",")}],"steps":[${steps.joinToString(",")}]}"""
    }

    private suspend fun startSelect() {
        val id = ++counter
        val clauses = channels.indices.shuffled(random).take(random.nextInt(1, 4)).map {
            Clause(listOf("send", "send", "receive", "receive_catching").random(random), it, ++counter)
        }
        val hasDefault = random.nextInt(6) == 0
        steps += """["select",$id,[${clauses.joinToString(",")}],$hasDefault]"""
        start(id) {
            select {
                clauses.forEachIndexed { index, clause ->
                    val channel = channels[clause.channel]
                    when (clause.kind) {
                        "send" -> channel.onSend(clause.element) { "[$index,\"sent\"]" }
                        "receive" -> channel.onReceive { "[$index,$it]" }
                        else -> channel.onReceiveCatching { "[$index,${describe(it, "unreachable")}]" }
                    }
                }
                if (hasDefault) onTimeout(0) { "\"default\"" }
            }
        }
    }

    private suspend fun startPlain(on: Int) {
        val id = ++counter
        val sending = random.nextBoolean()
        steps += """["on",$on,["${if (sending) "send" else "receive"}",$id]]"""
        start(id) { if (sending) channels[on].send(id).let { "\"sent\"" } else "${channels[on].receive()}" }
    }

    private suspend fun start(id: Int, operation: suspend () -> String) {
        pending[id] = scope.launch {
            finished[id] = try {
                operation()
            } catch (error: Exception) {
                if (isActive) describe(error) else "\"op_cancelled\""
            }
            pending -= id
        }
        settle()
    }

    private fun tryOnce(on: Int) {
        val element = ++counter
        steps += if (random.nextBoolean())
            """["on",$on,["try_send",$element,${describe(channels[on].trySend(element), "full")}]]"""
        else """["on",$on,["try_receive",${describe(channels[on].tryReceive(), "empty")}]]"""
    }

    private fun cancelOperation(id: Int) {
        pending.getValue(id).cancel()
        steps += """["cancel_op",$id]"""
    }

    private fun close(on: Int) {
        steps += if (random.nextInt(3) == 0) """["on",$on,["close_with_cause",${channels[on].close(Cause())}]]"""
        else """["on",$on,["close",${channels[on].close()}]]"""
    }

    private fun cancel(on: Int) {
        channels[on].cancel()
        steps += """["on",$on,["cancel"]]"""
    }

    private suspend fun settle() {
        repeat(4) { yield() }
        val outcomes = finished.entries.joinToString(",") { "\"${it.key}\":${it.value}" }
        val flags = channels.joinToString(",") { "${it.isClosedForSend},${it.isClosedForReceive}" }
        steps += """["settle",{$outcomes},[${undelivered.sorted().joinToString(",")}],$flags]"""
        finished.clear()
        undelivered.clear()
    }
}

fun main(args: Array<String>) = runBlocking {
    val first = args[0].toInt()
    for (seed in first until first + args[1].toInt()) println(SelectScenario(this, seed).record())
}
